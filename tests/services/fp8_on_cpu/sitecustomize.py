"""SGLang's FP8 products need a GPU or AMX. This multiplies the blocks out instead, and leaves its loading as it is."""

import importlib.machinery
import sys

MODULE = "sglang.srt.layers.quantization.fp8"


def replace_kernel(module):
    def apply(self, layer, x, bias=None):
        scales = layer.weight_scale_inv.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return module.torch.nn.functional.linear(x, (layer.weight.float() * scales).to(x.dtype), bias)

    module.Fp8LinearMethod.apply = apply
    module.Fp8LinearMethod.process_weights_after_loading = lambda self, layer: None


class Patcher:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != MODULE:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), replace_kernel(module))
        return spec


sys.meta_path.insert(0, Patcher)
