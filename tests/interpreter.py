"""A pytest plugin: with no GPU, this process's Triton kernels run in the interpreter.

Triton reads the switch as each kernel is defined, its own included, so it is set before any test module is imported.
It is then taken out of the environment, so that the servers and compilers that tests start do not inherit it.
"""

import os

import torch


def mend(interpreter, tl):
    """Two faults of Triton 3.6's interpreter: loop bounds fail from NumPy 2.4 on, and rounding to FP8 loses a carry."""
    patch_tensor, convert = interpreter._patch_lang_tensor, interpreter._convert_float

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def convert_exactly(values, source, target, rounding):
        if target != tl.float8e4nv:
            return convert(values, source, target, rounding)
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    interpreter._patch_lang_tensor, interpreter._convert_float = patch_tensor_and_index, convert_exactly


if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton
    import triton.runtime.interpreter

    triton.knobs.runtime.interpret = True
    del os.environ["TRITON_INTERPRET"]
    mend(triton.runtime.interpreter, triton.language)
