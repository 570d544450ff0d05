"""Errors name the argument, the first invalid row and a correction, and leave the model unchanged."""

import copy
import math

import pytest
import torch
from gpytorch.constraints import Interval
from support.helpers import Model, assert_close, compute_objective, make_positive_data, predict

from gpytorch_transport import (
    FixedNoiseTransportLikelihood,
    MultitaskTransportLikelihood,
    TransportLikelihood,
)
from gpytorch_transport.transports import Affine, BoxCox, Log, Logit, SinhArcsinh, StudentT


def replace_rows(tensor, value):
    """Return a copy of `tensor` with `value` in rows 3 and 5."""
    tensor = tensor.clone()
    tensor[[3, 5]] = value
    return tensor


# Each function maps valid inputs and targets to invalid ones. It is paired with the expected message.
INVALID_DATA = {
    "nan_target": (
        lambda x, y: (x, replace_rows(y, math.nan)),
        "targets must be finite, but row 3 is nan. Drop",
    ),
    "infinite_target": (
        lambda x, y: (x, replace_rows(y, math.inf)),
        "targets must be finite, but row 3 is inf. Drop",
    ),
    "nan_input": (
        lambda x, y: (replace_rows(x, math.nan), y),
        r"inputs must be finite, but row 3 \(index \(3, 0\)\) is nan",
    ),
    "negative": (
        lambda x, y: (x, replace_rows(y, -2.0)),
        "targets must lie in the support of BoxCox.*row 3 is -2. .*SinhArcsinh",
    ),
    "column": (lambda x, y: (x, y[:, None]), r"targets must have a shape that ends in \(8,\).*squeeze"),
    "short": (lambda x, y: (x, y[:7]), r"targets must have a shape that ends in \(8,\), but has \(7,\)"),
    "batches": (
        lambda x, y: (x.expand(2, 8, 2), y.expand(3, 8)),
        "targets has batch shape .3,.*same batch shape",
    ),
    "empty": (lambda x, y: (x[:0], y[:0]), "targets has no rows"),
    "array": (lambda x, y: (x, y.numpy()), "targets must be a tensor, but got ndarray.*as_tensor"),
    "input_array": (lambda x, y: (x.numpy(), y), "inputs must be a tensor, but got ndarray"),
    "half": (lambda x, y: (x, y.half()), "targets must be float32 or float64.*double"),
    "complex": (lambda x, y: (x * 1j, y), "inputs must be float32 or float64"),
}


@pytest.fixture
def model():
    return Model(*make_positive_data(8), TransportLikelihood(warp=BoxCox(), copula=StudentT()))


@pytest.fixture
def assert_model_unchanged(model):
    """Assert after the test that the state, data and predictions of `model` have not changed."""
    x = torch.rand(3, 2)
    state = copy.deepcopy(model.state_dict())
    data = (model.train_inputs, model.train_targets)
    expected = predict(model, x).quantile(0.01)
    yield
    assert_close(model.state_dict(), state, 0)
    assert_close((model.train_inputs, model.train_targets), data, 0)
    assert_close(predict(model, x).quantile(0.01), expected, 0)


@pytest.mark.usefixtures("assert_model_unchanged")
@pytest.mark.parametrize(("corrupt", "message"), INVALID_DATA.values(), ids=INVALID_DATA)
@pytest.mark.parametrize("entry_point", ["constructor", "set_train_data", "get_fantasy_model"])
def test_invalid_training_data_raise(model, entry_point, corrupt, message):
    call = {
        "constructor": lambda x, y: Model(x, y, model.likelihood),
        "set_train_data": lambda x, y: model.set_train_data(x, y, strict=False),
        "get_fantasy_model": model.get_fantasy_model,
    }[entry_point]
    prefix = "train_" if entry_point == "constructor" else ""
    with pytest.raises((ValueError, TypeError), match=prefix + message):
        call(*corrupt(*make_positive_data(8)))


@pytest.mark.usefixtures("assert_model_unchanged")
def test_strict_mode_error_leaves_inputs_and_warp_unchanged(model):
    x, y = make_positive_data(8)
    with pytest.raises(RuntimeError, match="Cannot modify dtype of targets"):
        model.set_train_data(x, replace_rows(y, 0.0).float())


@pytest.mark.usefixtures("assert_model_unchanged")
@pytest.mark.parametrize("name", ["nan_target", "infinite_target", "negative", "column", "short"])
def test_invalid_targets_raise_in_log_prob(model, name):
    corrupt, message = INVALID_DATA[name]
    x, y = corrupt(model.train_inputs[0], model.train_targets)
    with pytest.raises(ValueError, match=message.replace("targets", "target")):
        model.likelihood(model.train()(x)).log_prob(y)


@pytest.mark.usefixtures("assert_model_unchanged")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x, y: model(replace_rows(x, math.inf)), "inputs must be finite, but row 3"),
        (lambda model, x, y: model(x[:, 0]), "training inputs have 2 column.*n x 2"),
        (lambda model, x, y: model(x, x), "inputs must be 1 tensor"),
        (lambda model, x, y: model(x).log_prob(y[:, None]), "value must have a shape.*squeeze"),
        (lambda model, x, y: model(x).log_prob(replace_rows(y, math.nan)), "value must be finite, but row 3"),
        (lambda model, x, y: model(x).marginal_log_prob(y[:, None]), "value has shape.*squeeze"),
        (lambda model, x, y: model(x).cdf(y[:3]), r"value has shape \(3,\)"),
        (lambda model, x, y: model(x).cdf(replace_rows(y, math.nan)), "value must not be NaN, but row 3"),
        (lambda model, x, y: model(x).quantile(95), "p must be a probability.*0.95"),
        (lambda model, x, y: model(x).rsample(base_samples=y), "base_samples must.*get_base_samples"),
        (
            lambda model, x, y: model.likelihood(model(x), noise=replace_rows(y, -1.0)),
            "noise must not be negative, but row 3",
        ),
        (lambda model, x, y: model.likelihood(model(x), noise=y[:3]), "noise must have a shape that ends in"),
        (lambda model, x, y: model.get_fantasy_model(x, y, noise=y), "FixedNoiseTransportLikelihood"),
        (
            lambda model, x, y: setattr(model.likelihood.warp, "power", -1.0),
            "power must be finite and at least 0",
        ),
    ],
)
def test_invalid_arguments_raise_in_eval_mode(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model, *make_positive_data(8))


@pytest.mark.parametrize(
    ("warp", "value", "message"),
    [
        (Log, 0.0, "Log.*row 3 is 0. .*BoxCox for zeros"),
        (lambda: BoxCox(shift=0.0), 0.0, "row 3 is 0. .*positive shift"),
        (lambda: BoxCox(shift=1.0), -0.5, "row 3 is -0.5"),
        (lambda: Logit(0.0, 9.0), 9.0, "row 3 is 9. .*widen"),
        (lambda: [Affine(1.0, 1.0), Log()], -1.0, "row 3 is -1. .*the one before"),
        (lambda: SinhArcsinh(tail=5.0), 1e100, "finite latent value.*row 3.*Rescale"),
    ],
)
def test_targets_outside_the_warp_support_raise(warp, value, message):
    x, y = make_positive_data(8)
    with pytest.raises(ValueError, match=f"train_targets must .*{message}"):
        Model(x, replace_rows(y, value), TransportLikelihood(warp=warp()))


def test_incompatible_dtypes_raise():
    x, y = make_positive_data(8)
    with pytest.raises(
        TypeError, match=r"train_targets has dtype torch.float64, but the inputs have torch.float32"
    ):
        Model(x.float(), y, TransportLikelihood())
    with pytest.raises(TypeError, match=r"inputs has dtype torch.float64, but the training inputs have"):
        predict(Model(x, y, TransportLikelihood()).float(), x)
    with pytest.raises(TypeError, match=r"train_inputs has dtype torch.int64.*\.double"):
        compute_objective(Model(torch.arange(8), y, TransportLikelihood()))


def test_known_noise_with_wrong_row_count_raises():
    x, y = make_positive_data(8)
    with pytest.raises(ValueError, match=r"noise has shape \(7,\), but there are 8"):
        Model(x, y, FixedNoiseTransportLikelihood(y[:7]))
    model = Model(x, y, FixedNoiseTransportLikelihood(y))
    model.set_train_data(x[:5], y[:5], strict=False)
    with pytest.raises(ValueError, match=r"Set likelihood\.noise"):
        compute_objective(model)


def test_invalid_multitask_data_raise():
    x, y = make_positive_data(8)
    with pytest.raises(ValueError, match="MultitaskTransportLikelihood"):
        Model(x, y[:, None].expand(8, 2), TransportLikelihood())
    with pytest.raises(ValueError, match=r"row 3 \(index \(3, 0\)\) is -1"):
        Model(x, replace_rows(x, -1.0), MultitaskTransportLikelihood(2, warp=Log()))
    with pytest.raises(ValueError, match="MultitaskMultivariateNormal of as many tasks"):
        compute_objective(Model(x, x, MultitaskTransportLikelihood(2)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TransportLikelihood(BoxCox()), "warp= and copula="),
        (lambda: TransportLikelihood(warps=BoxCox()), "warps"),
        (lambda: TransportLikelihood(warp=BoxCox), "warp must be an instance"),
        (lambda: TransportLikelihood(warp=[StudentT()]), "item 0 is StudentT"),
        (lambda: TransportLikelihood(copula=Log()), "copula must be"),
        (lambda: MultitaskTransportLikelihood(2, warp=BoxCox(batch_shape=[3])), "one in each task"),
        (
            lambda: FixedNoiseTransportLikelihood(torch.tensor([1.0, math.nan])),
            "noise must be finite, but row 1",
        ),
        (lambda: StudentT(df=0.0), "df must be finite and above 0"),
        (lambda: StudentT(df=math.inf), "df must be finite"),
        (lambda: Affine(scale=-1.0), "scale must be finite and above 0"),
        (lambda: BoxCox(torch.tensor([0.1, 0.2])), "batch_shape is"),
        (lambda: BoxCox(power_constraint=Interval(-1.0, 1.0)), "must not allow values below 0"),
        (lambda: Logit(2.0, 1.0), "lower must be less"),
    ],
)
def test_invalid_constructor_arguments_raise(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
