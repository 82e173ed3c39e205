import pytest
from devices import device

from anydevice.utilities.policy.request import is_of_model, parse_models
from anydevice.utilities.policy.situation import is_weak
from anydevice.utilities.units import MIB


@pytest.mark.parametrize(
    ("asked", "name", "matches"),
    [
        ("a100", "NVIDIA A100-SXM4-80GB", True),
        ("A10", "NVIDIA A100-SXM4-80GB", False),
        ("A10", "NVIDIA A10G", False),
        ("H200", "NVIDIA GH200 480GB", False),
        ("A100 80GB", "NVIDIA A100-SXM4-80GB", True),
        ("A100 80 GB", "NVIDIA A100-SXM4-80GB", True),
        ("A100 40GB", "NVIDIA A100-SXM4-80GB", False),
        (" rtx4070ti ", "NVIDIA GeForce RTX 4070 Ti", True),
        ("4070ti", "NVIDIA GeForce RTX 4070", False),
        ("H100, t4,", "Tesla T4", True),
        ("1g.10gb", "NVIDIA A100-SXM4-80GB MIG 1g.10gb", True),
        ("arc a770", "Intel(R) Arc(TM) A770 Graphics", True),
        ("T4", None, False),
    ],
)
def test_a_model_is_whole_words_of_the_name(asked, name, matches):
    assert is_of_model(device(name=name), parse_models(asked)) is matches


@pytest.mark.parametrize(
    ("model", "error"), [("", ValueError), (" , ", ValueError), ("x" * 501, ValueError), (3090, TypeError)]
)
def test_what_names_no_model_is_refused(model, error):
    with pytest.raises(error, match="A100"):
        parse_models(model)


def card(mib, **fields):
    return device(total=mib and mib * MIB, **fields)


@pytest.mark.parametrize(
    ("device", "other", "minor"),
    [
        (card(4096), card(81920), True),
        (card(4096), card(16376), True),  # An RTX 4080, and a T4: both are sold as 16 GB.
        (card(4096), card(15360), True),
        (card(4096), card(12288), False),
        (card(2048), card(8192), True),
        (card(4864), card(81920), False),  # The smallest MIG instance.
        (card(None), card(81920), False),
        (card(65536, integrated=True), card(8192), True),
        (card(4096), card(65536, integrated=True), False),
        (card(512, integrated=True), card(65536, integrated=True), False),
    ],
)
def test_minor_devices(device, other, minor):
    assert is_weak(device, [device, other]) is minor
