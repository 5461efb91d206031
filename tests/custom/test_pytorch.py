import copy
from functools import partial

import numpy as np
import pytest
import safetensors.numpy

from fedq.errors import FedqError
from fedq.privacy.accountant import epsilon


@pytest.fixture
def torch(library):
    torch = library("torch")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return torch


@pytest.fixture
def nn(torch):
    return torch.nn


@pytest.fixture
def adapter(torch):
    from fedq.adapters import pytorch

    return pytorch


@pytest.fixture
def trainer(torch, adapter):
    inputs = torch.randn(33, 4)
    rows = torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0).long())

    def build(module, data=rows, lr=0.1, **options):
        return adapter.TorchTrainer(
            module, data, optimizer=partial(torch.optim.SGD, lr=lr), **options
        )

    build.rows = rows
    return build


def step(site, trainer, **settings):
    before = trainer.initial()
    after = site(trainer, **settings).fit(copy.deepcopy(before))
    return {name: after[name] - before[name] for name in before}


def test_one_full_batch_is_one_step_of_plain_pytorch(nn, site, trainer):
    module = nn.Linear(4, 2)
    plain = copy.deepcopy(module)
    inputs, targets = trainer.rows.tensors
    nn.functional.cross_entropy(plain(inputs), targets).backward()
    as_list = [(row.double().numpy(), int(target)) for row, target in trainer.rows]
    moved = step(site, trainer(module, as_list, batch_size=64))
    np.testing.assert_allclose(moved["weight"], -0.1 * plain.weight.grad, atol=1e-6)


def test_batch_norm_buffers_are_statistics_and_no_batch_is_one_record(nn, site, trainer):
    built = trainer(nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)).eval(), batch_size=32)
    assert built.statistics == {"1.running_mean", "1.running_var", "1.num_batches_tracked"}
    moved = step(site, built)
    assert moved["1.num_batches_tracked"] == 2
    assert moved["1.running_var"].all()


@pytest.mark.parametrize("budget", [None, 3])
def test_tied_and_frozen_layers(torch, nn, adapter, site, trainer, tmp_path, budget):
    def network():
        layers = nn.Linear(4, 4), nn.BatchNorm1d(4).eval(), nn.Linear(4, 4), nn.Linear(4, 4)
        layers[3].weight = layers[2].weight
        module = nn.Sequential(*layers, nn.Dropout(0.1))
        module[:2].requires_grad_(False)
        module.register_buffer("mask", torch.full((2,), -torch.inf))
        return module

    built = trainer(network())
    moved = step(site, built, epsilon=budget)
    assert {name for name in moved if moved[name].any()} == {"2.weight", "2.bias", "3.bias"}
    assert not {"3.weight", "mask"} & moved.keys()
    safetensors.numpy.save_file(built.initial(), tmp_path / "model.safetensors")
    assert torch.equal(adapter.load_model(network(), tmp_path)[3].weight, built.module[2].weight)
    with pytest.raises(FedqError, match="does not match the module"):
        adapter.load_model(nn.Linear(4, 2), tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("budget", [None, 3])
def test_half_precision_keeps_steps_smaller_than_its_own_rounding(
    torch, nn, site, trainer, dtype, budget
):
    module = nn.Linear(4, 2)
    half = copy.deepcopy(module).to(getattr(torch, dtype))
    expected, moved = (step(site, trainer(m, lr=1e-4), epsilon=budget) for m in (module, half))
    assert moved["weight"].dtype == np.float32
    np.testing.assert_allclose(moved["weight"], expected["weight"], rtol=0.05, atol=1e-6)


def test_fedprox_pulls_towards_the_global_model(nn, site, trainer):
    module = nn.Linear(4, 2)
    first, free, held = (
        step(site, trainer(copy.deepcopy(module), batch_size=64, **options))["weight"]
        for options in ({}, {"epochs": 2}, {"epochs": 2, "proximal": 3})
    )
    by_job = step(site, trainer(module, batch_size=64, epochs=2), proximal=3)["weight"]
    np.testing.assert_allclose(by_job, held, atol=1e-6)
    np.testing.assert_allclose(held, free - 0.1 * 3 * first, atol=1e-6)


def test_dp_is_calibrated_to_the_job_and_adds_that_noise(nn, site, trainer):
    built = trainer(nn.Linear(4, 2000), lr=1, batch_size=11)
    opened = site(built, epsilon=1, updates=7)
    assert opened.plan[0].steps == 7 * 3
    assert 0.99 < epsilon(opened.plan, 1e-5) <= 1
    deviation = step(site, built, epsilon=1, updates=7)["weight"].std()
    assert deviation == pytest.approx(opened.charge.noise * 3**0.5 / 11, rel=0.03)


@pytest.mark.parametrize("held", [1 << 25, 25])
def test_dp_bounds_one_record_even_under_a_loss_that_couples_them(
    torch, nn, site, trainer, monkeypatch, held
):
    def loss(output, target):
        return nn.functional.cross_entropy(output, target) * output.detach().abs().max()

    monkeypatch.setattr("fedq.adapters.pytorch_private._MAX_GRADIENT_VALUES", held)
    module, (inputs, targets) = nn.Linear(4, 2), trainer.rows.tensors
    outlier = torch.cat([inputs[:-1], torch.tensor([[1e4, -1e4, 1e4, 1e4]])])
    sums = []
    for rows in (inputs, outlier):  # The seed is the same, and so is the noise.
        data = torch.utils.data.TensorDataset(
            rows, torch.cat([targets[:-1], module(outlier[-1:]).argmin(1)])
        )
        built = trainer(copy.deepcopy(module), data, lr=33, loss=loss, batch_size=64)
        sums.append(np.concatenate([d.ravel() for d in step(site, built, epsilon=3).values()]))
    assert 0.1 < np.linalg.norm(sums[0] - sums[1]) <= 2  # One record out, and one in.


def test_under_dp_no_single_record_can_make_an_update_fail(torch, nn, site, trainer):
    inputs, targets = (tensor.clone() for tensor in trainer.rows.tensors)
    inputs[0] = torch.inf
    built = trainer(nn.Linear(4, 2), torch.utils.data.TensorDataset(inputs, targets), batch_size=64)
    assert np.isfinite(step(site, built, epsilon=3)["weight"]).all()


def test_dp_survives_empty_samples(nn, site, trainer):
    moved = step(site, trainer(nn.Linear(4, 2), batch_size=1), epsilon=3)
    assert np.isfinite(moved["weight"]).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dp_takes_padding_tied_layers_and_activations_in_place(torch, nn, site, trainer, dtype):
    words, out = nn.Embedding(5, 4, padding_idx=1), nn.Linear(4, 5)
    out.weight = words.weight
    module = nn.Sequential(words, nn.Linear(4, 4), nn.ReLU(inplace=True), out)
    data = torch.utils.data.TensorDataset(*torch.randint(5, (2, 33)))
    moved = step(site, trainer(module.to(getattr(torch, dtype)), data), epsilon=3)
    assert all(change.any() and np.isfinite(change).all() for change in moved.values())


def test_dp_refuses_what_it_does_not_cover(torch, nn, site, trainer):
    class Centred(nn.Module):
        def forward(self, x):
            return x - x.mean(0)

    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(4))

        def forward(self, x):
            self.seen += x.detach().sum(0)
            return x

    class Folded(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(2, 2)

        def forward(self, x):
            return self.inner(x.reshape(-1, 2)).reshape(-1, 4)

    class Reused(Folded):
        def forward(self, x):
            return (self.inner(x[:, :2]).tanh() @ self.inner.weight).repeat(1, 2)

    for layer, cause in [
        (nn.BatchNorm1d(4), "`0` .BatchNorm1d. mixes"),
        (nn.BatchNorm1d(4, affine=False), "mixes"),
        (nn.Embedding(4, 4, max_norm=1), "max_norm"),
        (nn.LSTM(4, 4), "Opacus cannot train"),
        (Centred(), "depends on the others"),
        (Remembering(), r"changed the buffer `0\.seen`"),
        (Folded(), r"gradient of `0\.inner"),
        (Reused(), r"`0\.inner\.weight` is used outside"),
    ]:
        with pytest.raises(FedqError, match=cause):
            step(site, trainer(nn.Sequential(layer, nn.Linear(4, 2))), epsilon=3)


def test_mistakes_are_named(torch, nn, adapter, site, trainer):
    with pytest.raises(FedqError, match=r"loader\.dataset"):
        trainer(nn.Linear(4, 2), torch.utils.data.DataLoader(trainer.rows))
    with pytest.raises(FedqError, match="all are frozen"):
        trainer(nn.Linear(4, 2).requires_grad_(False))
    stranger = torch.optim.SGD(nn.Linear(4, 2).parameters())
    with pytest.raises(FedqError, match="parameters that it is given"):
        step(
            site, adapter.TorchTrainer(nn.Linear(4, 2), trainer.rows, optimizer=lambda _: stranger)
        )
