import pytest

from sparsegate.layers import PRESETS
from sparsegate.training import SIZES, Settings, read_settings


def config(**given):
    settings = Settings.of(given)
    return settings.decoder_config(settings.vocab_size, settings.context)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("preset", ["top-k", *PRESETS])
def test_every_preset_costs_what_the_dense_block_costs(size, preset):
    decoder = config(size=size, preset=preset)
    moe = decoder.moe
    used = moe.experts_per_token + moe.shared_experts
    exact_width = 3 * decoder.d_model * SIZES[size]["d_ff"] / (used * moe.expert_parameters / moe.d_expert)
    assert moe.d_expert == round(exact_width)


def test_the_default_holds_eight_times_the_dense_parameters_and_sees_no_later_token():
    decoder = config()
    assert decoder.moe.num_experts * decoder.moe.expert_parameters == 8 * 3 * decoder.d_model * SIZES["tiny"]["d_ff"]
    assert not decoder.moe.sees_later_tokens


def test_overrides_win_and_the_rest_is_fitted_around_them():
    moe = config(preset="mixtral", d_ff=600, expansion=2, moe={"top_k": 3, "shared_experts": 1, "d_shared": 300}).moe
    assert (moe.num_experts, moe.top_k, moe.d_expert) == (6, 3, 100)
    assert config(moe={"top_k": "2"}).moe == config(moe={"top_k": 2}).moe
    assert config(moe={"num_experts": 9, "d_expert": 7}).moe.d_expert == 7


def test_the_learning_rate_rises_holds_and_falls():
    settings = Settings.of({"steps": 10, "learning_rate": 4.0, "warmup": 0.2, "decay": 0.4})
    assert [settings.learning_rate_at(step) for step in range(1, 11)] == [2, 4, 4, 4, 4, 4, 4, 3, 2, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_assignments_override_the_file_key_by_key(tmp_path, encoding):
    (tmp_path / "a.toml").write_text("steps = 5 # é\n[moe]\ntop_k = 2\nz_loss = 0.1\n", encoding, newline="\r\n")
    values = read_settings(tmp_path / "a.toml", ["moe.top_k=3", "preset=st-moe", "dense_layers=[0]"])
    assert values == {"steps": 5, "moe": {"top_k": 3, "z_loss": 0.1}, "preset": "st-moe", "dense_layers": [0]}


def test_a_file_that_cannot_be_decoded_is_named(tmp_path):
    (tmp_path / "a.toml").write_bytes(b"# a comment\n" * 50_000 + b"steps = 5 # \xe9\n")
    with pytest.raises(ValueError, match=r"a\.toml"):
        read_settings(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lerning_rate": 1}, "lerning_rate is not a setting; did you mean learning_rate"),
        ({"moe": {"topk": 1}}, "did you mean top_k"),
        ({"top_k": 1}, r"did you mean moe\.top_k"),
        ({"preset": "swich"}, "no preset 'swich'.*switch"),
        ({"size": "huge"}, "no size 'huge'"),
        ({"steps": 0}, "steps=0"),
        ({"learning_rate": float("nan")}, "learning_rate=nan"),
        ({"moe": {"top_k": 9, "num_experts": 4}}, "top_k=9 exceeds"),
        ({"num_heads": 5}, "does not divide"),
        ({"preset": "dense", "moe": {"top_k": 1}}, "does not apply"),
        ({"lora": 4}, "--from"),
        ({"from_model": "a", "preset": "switch"}, "preset describes a new model"),
    ],
)
def test_a_bad_setting_is_named_in_one_line(given, message):
    with pytest.raises(ValueError, match=message) as caught:
        Settings.of(given)
    assert "\n" not in str(caught.value)


def test_every_preset_starts_from_the_same_initialisation_unless_one_is_asked_for():
    def initialisation(preset, **moe):
        config = Settings.of({"preset": preset, "moe": moe}).decoder_config(256, 64).moe
        return config.init_std, config.init_scale, config.init_cutoff

    assert {initialisation(preset) for preset in PRESETS} == {(None, 0.3, None)}
    assert initialisation("switch", init_std=0.02) == (0.02, None, None)
