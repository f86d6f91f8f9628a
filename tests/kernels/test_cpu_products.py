import pytest
import torch

from moeray.kernels import cpu_products
from tests.devices import assert_close

CAN_PACK = cpu_products.ON_X86 and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # even if it only emulates the type


@pytest.mark.skipif(not CAN_PACK, reason="oneDNN has no bfloat16 on this CPU")
def test_packed_weights_give_the_same_products_and_go_with_their_tensor(monkeypatch):
    monkeypatch.setattr(cpu_products, "HAS_BFLOAT16", True)
    monkeypatch.setattr(cpu_products, "_packed", {})
    stack, x = (torch.randn(shape, device="cpu").bfloat16() for shape in [(3, 50, 96), (5, 96)])
    cpu_products.keep_packed([stack])
    assert len(cpu_products._packed) == 3
    for part in (1,), (2, slice(7)):
        assert_close(cpu_products.product_reference(x, stack[part]), x.float() @ stack[part].float().T)
    del stack
    assert not cpu_products._packed
