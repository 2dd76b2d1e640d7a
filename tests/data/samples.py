"""Small tokenizers, and chat templates in the manner of the well-known families."""

import tokenizers
from tokenizers import decoders, pre_tokenizers, processors

from sparsegate.models import Tokenizer
from sparsegate.models.chat_template import ChatTemplate

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))

CHATML = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<stop>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
# Reasoning is shown only after the last question, and the last reply always has a block for it.
QWEN3 = """
{%- if tools %}{{ '<turn>system\n' + tools | tojson + '<stop>\n' }}{% endif %}
{%- set last = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages if m.role != 'developer' %}
  {{- '<turn>' + m.role + '\n' }}
  {%- if m.role == 'assistant' and loop.index0 > last.question and (loop.last or m.reasoning_content) %}
    {{- '<think>' + (m.reasoning_content or '') + '</think>' }}
  {%- endif %}
  {{- m.content if m.content is string else '' }}
  {%- for call in m.tool_calls or [] %}
    {{- '<call>' + call.function.name + call.function.arguments | tojson + '</call>' }}
  {%- endfor %}
  {{- '<stop>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<turn>assistant\n' + '<think></think>' * (enable_thinking is false) }}{% endif %}
"""
LLAMA3 = """
{{- bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}
  {{- '<turn>' + m.role + '\n\n' }}
  {%- if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson + '<handoff>' }}
  {%- else %}{{ m.content | trim + '<stop>' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<turn>assistant\n\n' }}{% endif %}
"""
GEMMA = """
{{- bos_token }}
{%- for m in messages %}
  {%- if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate.') }}{% endif %}
  {{- '<turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' }}
  {%- if m.content is string %}{{ m.content | trim }}
  {%- else %}{{ m.content | map(attribute='text') | join('|') }}{% endif %}
  {{- '<stop>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<turn>model\n' }}{% endif %}
"""
# The system prompt goes into the last message, and only if that is the user's.
MISTRAL = """
{{- bos_token }}
{%- for m in messages if m.role != 'system' %}
  {%- if m.role == 'user' %}
    {{- '[INST] ' + (messages[0].content + '\n' if loop.last and messages[0].role == 'system' else '') }}
    {{- m.content + '[/INST]' }}
  {%- else %}{{ ' ' + m.content + eos_token }}{% endif %}
{%- endfor %}
"""
# The last answer ends otherwise than earlier ones, and a tool call in a third way.
HARMONY = """
{%- if tools %}{{ '<turn>developer ' + tools | tojson + '<stop>' }}{% endif %}
{%- for m in messages %}
  {%- set answered = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}
  {%- if m.thinking and not answered %}{{ '<turn>assistant analysis ' + m.thinking + '<stop>' }}{% endif %}
  {%- if m.tool_calls %}
    {{- '<turn>assistant to=' + m.tool_calls[0].function.name + m.tool_calls[0].function.arguments | tojson }}<handoff>
  {%- elif m.role == 'assistant' %}
    {{- '<turn>assistant final ' + m.content + ('<return>' if loop.last and not add_generation_prompt else '<stop>') }}
  {%- else %}{{ '<turn>' + m.role + ' ' + m.content + '<stop>' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<turn>assistant{% endif %}
"""
# Nothing closes a turn: the next role's token ends it.
GLM = """
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}
  {{- '<' + m.role + '>\n' + (m.content or '') }}
  {%- for call in m.tool_calls or [] %}
    {{- '<call>' + call.function.name + call.function.arguments | tojson + '</call>' }}
  {%- endfor %}
{%- endfor %}
{%- if add_generation_prompt %}<assistant>{% endif %}
"""
# No token at all ends a turn, and each is numbered.
ROUNDS = """
{%- for m in messages %}{{ '[%d] %s: %s\n' % (loop.index, m.role, m.content) }}{% endfor %}
{%- if add_generation_prompt %}[{{ messages | length + 1 }}] assistant:{% endif %}
"""
SPECIAL = ["<s>", "<end>", "<turn>", "<stop>", "<handoff>", "<return>", "<user>", "<assistant>", "<tool>", "</call>"]


def byte_tokenizer(template=None, start=False):
    """One token for each byte, and the special ones. Only <end> is known to end anything."""
    vocabulary = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    if start:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    roles = {"bos_token": "<s>", "eos_token": "<end>"}
    return Tokenizer(backend, (257,), template and ChatTemplate(template, roles), special_tokens=roles)


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def parts(tokenizer, tokens):
    """Return the whole text, and the part of it that is scored."""
    return tokenizer.decode([max(t, ~t) for t in tokens]), tokenizer.decode([t for t in tokens if t >= 0])
