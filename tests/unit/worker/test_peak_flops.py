import pytest

from shoal.planning.rates import bfloat16_tflops


@pytest.mark.parametrize(
    ("device_kind", "tflops"),
    [
        ("TPU v4", 275),
        ("TPU v5 lite", 197),
        ("TPU v5", 459),
        ("TPU v5p", 459),
        ("TPU v6 lite", 918),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A1000", None),
        ("cpu", None),
    ],
)
def test_a_device_has_its_makers_peak(device_kind, tflops):
    assert bfloat16_tflops(device_kind) == tflops
