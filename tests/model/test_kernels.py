from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import tiny
import torch
from torch.nn.functional import linear

import noir_lens as nl
from noir_lens.model import kernels
from noir_lens.model.kernels import fast_kernels, widened_products

CPU = torch.device("cpu")
needs_one_dnn = pytest.mark.skipif(
    not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()),
    reason="oneDNN is used only on x86",
)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


WEIGHT, BIAS = noise(384, 256), noise(384)
PRODUCTS = {
    "linear": lambda x: linear(x, WEIGHT, BIAS),
    "no bias": lambda x: linear(x, WEIGHT),
    "transposed weight": lambda x: linear(x, WEIGHT.T.contiguous().T, BIAS),
    "strided bias": lambda x: linear(x, WEIGHT, BIAS.repeat_interleave(2)[::2]),
    "strided batch": lambda x: linear(torch.stack([x, -x]).transpose(0, 1), WEIGHT, BIAS),
    "addmm": lambda x: torch.addmm(BIAS, x, WEIGHT.T.contiguous()),
}


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setenv("NOIR_LENS_ONEDNN", "1")


@pytest.mark.parametrize(("capability", "used"), [("AVX2", False), ("AVX512", True)])
def test_one_dnn_is_left_to_the_processors_on_which_it_is_faster(
    answered, monkeypatch, capability, used
):
    monkeypatch.delenv("NOIR_LENS_ONEDNN")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    with torch.no_grad(), kernels.fast_kernels(torch.device("cpu")):
        torch.nn.functional.linear(torch.ones(8, 256), torch.ones(256, 256))
    assert bool(answered) == used


@pytest.fixture
def answered(monkeypatch):
    """The number of rows in each product that oneDNN has worked out."""
    kernel, rows = torch.ops.mkldnn._linear_pointwise, []

    def counted(*args):
        outputs = kernel(*args)
        rows.append(outputs.shape[:-1].numel())
        return outputs

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", counted)
    return rows


@needs_one_dnn
@pytest.mark.parametrize("rows", [1, 37, 64, 1001])
@pytest.mark.parametrize("kind", PRODUCTS)
def test_one_dnn_is_used_and_equals_torchs_own_product(answered, kind, rows):
    inputs = noise(rows, 256)
    expected = PRODUCTS[kind](inputs)
    with torch.no_grad(), fast_kernels(CPU):
        outputs = PRODUCTS[kind](inputs)
    assert len(answered) == 1
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=0)


@needs_one_dnn
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_scoring_a_model_goes_through_one_dnn(answered, kind):
    model = tiny.model(f"{kind}-gpt2", **{"n_inner" if kind == "bridge" else "d_mlp": 2048})
    task = tiny.task(6)
    logits = torch.as_tensor(nl.evaluate(model, task).logits).float()
    assert answered
    torch.testing.assert_close(logits, tiny.label_logits(model, task), atol=1e-4, rtol=0)


@needs_one_dnn
def test_batches_of_every_size_leave_one_dnn_few_kernels_to_keep(answered):
    inputs, sizes = noise(1024, 256), range(1, 1025, 3)
    with torch.no_grad(), fast_kernels(CPU):
        for size in sizes:
            linear(inputs[:size], WEIGHT)
    assert len(set(answered)) <= 64
    assert sum(sizes) <= sum(answered) < 1.05 * sum(sizes)


@pytest.mark.parametrize("broken", ["missing", "failing"])
def test_torchs_own_product_stands_in_for_a_broken_kernel(monkeypatch, broken):
    failing = Mock(_linear_pointwise=Mock(side_effect=RuntimeError("no such overload")))
    monkeypatch.setattr(torch.ops, "mkldnn", failing if broken == "failing" else object())
    inputs = noise(37, 256)
    with torch.no_grad(), fast_kernels(CPU):
        outputs = linear(inputs, WEIGHT, BIAS)
    assert torch.equal(outputs, linear(inputs, WEIGHT, BIAS))


@needs_one_dnn
@pytest.mark.parametrize("kind", PRODUCTS)
def test_one_dnn_works_out_the_gradient_that_plain_autograd_does(answered, kind):
    def gradient(context):
        inputs = noise(37, 256).requires_grad_()
        with context:
            outputs = PRODUCTS[kind](inputs).mul_(0.05)
        return torch.autograd.grad(outputs.sin().sum(), inputs)[0]

    expected = gradient(nullcontext())
    torch.testing.assert_close(gradient(fast_kernels(CPU)), expected, atol=1e-4, rtol=0)
    assert len(answered) == 2


@pytest.mark.parametrize("one_dnn", ["0", "1"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_keeps_nothing_for_its_weights_gradient(monkeypatch, one_dnn, dtype):
    monkeypatch.setenv("NOIR_LENS_ONEDNN", one_dnn)
    layer, kept = torch.nn.Linear(256, 384, dtype=dtype), []
    inputs = noise(5, 256).to(dtype).requires_grad_()
    noting = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x)
    with noting, fast_kernels(CPU):
        layer(inputs).sum().backward()
    assert [x.numel() for x in kept] == [layer.weight.numel()]
    assert layer.weight.grad is None
    torch.testing.assert_close(inputs.grad[0], layer.weight.sum(0))


def test_a_widened_product_is_the_exact_one_rounded_once():
    given = [noise(*shape).bfloat16() for shape in [(5, 64), (2500, 64), (2500,)]]
    with widened_products():
        outputs = linear(*given)
    torch.testing.assert_close(outputs, linear(*(x.double() for x in given)).bfloat16())
