"""Tensors in, tensors out: the backends of the experts op. Nothing here knows of modules or routers."""
