"""Explicit arguments take effect or raise, and errors in the user's code propagate."""

import copy

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.constraints import GreaterThan, Positive
from gpytorch.kernels import MaternKernel, MultitaskKernel, ScaleKernel
from gpytorch.means import ConstantMean, MultitaskMean
from linear_operator.utils.errors import NotPSDError
from saved import cases
from support.helpers import (
    DeepModel,
    Model,
    assert_close,
    make_positive_data,
    make_warped_t_likelihood,
    predict,
)

from gpytorch_transport import (
    ArchimedeanProcess,
    FixedNoiseTransportLikelihood,
    MultitaskTransportLikelihood,
    TransportLikelihood,
    TransportRegressor,
    average,
    fit,
    load,
    save,
    settings,
)
from gpytorch_transport._core.hyperparameters import is_default_constraint
from gpytorch_transport.models import ConstantMeanGP
from gpytorch_transport.transports import BoxCox, Clayton, Gumbel

SHORT_FIT_OPTIONS = {"starts": 1, "max_steps": 2}


def make_small_model(kind, constraint):
    x, y = make_positive_data(8)
    y = 1e-4 * y
    if kind == "multitask":
        likelihood = MultitaskTransportLikelihood(2, 0, (), None, None, constraint)
        kernel_and_mean = MultitaskKernel(MaternKernel(), 2), MultitaskMean(ConstantMean(), 2)
        return Model(x, torch.stack([y, 2 * y], -1), likelihood, *kernel_and_mean)
    if kind == "archimedean":
        return ArchimedeanProcess([x], [y], TransportLikelihood(None, constraint, copula=Clayton()))
    if kind == "additional":
        likelihood = FixedNoiseTransportLikelihood(torch.full((8,), 1e-5), True, noise_constraint=constraint)
    else:
        likelihood = TransportLikelihood(noise_constraint=constraint)
    return ConstantMeanGP(x, y, likelihood, ScaleKernel(MaternKernel()))


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("kind", ["single", "saved", "multitask", "additional", "archimedean"])
def test_only_a_default_noise_bound_is_lowered(kind, is_given, tmp_path):
    model = make_small_model(kind, GreaterThan(1e-4) if is_given else None)
    if kind == "saved":
        save(model, tmp_path / "model.pt")
        model = load(tmp_path / "model.pt")
    fit(model, **SHORT_FIT_OPTIONS)
    constraints = model.likelihood.named_constraints()
    bounds = [constraint.lower_bound.item() for name, constraint in constraints if "noise" in name]
    assert bounds
    assert all(bound == 1e-4 if is_given else bound < 1e-10 for bound in bounds)


def test_only_a_default_box_cox_power_is_capped():
    years = torch.tensor([2003.0, 1950, 1997, 2000, 2009])
    powers = []
    for constraint in (None, Positive()):
        model = Model(
            torch.linspace(0, 1, 5), years, TransportLikelihood(warp=BoxCox(power_constraint=constraint))
        )
        fit(model, starts=2)
        powers.append(model.likelihood.warp.power.item())
    assert powers[0] < 5.001 < powers[1]


def test_version_1_files_keep_their_default_constraints():
    surrogate = load(cases.SAVED_DIRECTORY / "v1" / "surrogate.pt")
    assert is_default_constraint(surrogate.likelihood.noise_covar.raw_noise_constraint)
    assert_close(surrogate.covar_module.lengthscale, surrogate.covar_module.base_kernel.lengthscale)
    assert load(cases.SAVED_DIRECTORY / "v1" / "surrogate.pt", into=cases.surrogate()).num_outputs == 2
    likelihood = load(cases.SAVED_DIRECTORY / "v1" / "sparse.pt").likelihood
    assert is_default_constraint(likelihood.noise_covar.raw_noise_constraint)
    assert is_default_constraint(likelihood.warp.raw_power_constraint)


def test_min_variance_applies_when_it_is_set_to_its_default_value():
    model = Model(*make_positive_data(8), TransportLikelihood())
    model.covar_module.outputscale = 1e-14
    x = torch.rand(2, 2)
    assert (predict(model, x, noise=False).variance < 1e-13).all()
    with gpytorch.settings.min_variance(double_value=1e-10):
        assert_close(predict(model, x, noise=False).variance / 1e-10, torch.ones(2))


def test_cg_limits_come_from_settings_solver():
    with gpytorch.settings.cg_tolerance(0.99), gpytorch.settings.max_cg_iterations(20):
        assert settings.get_cg_limits() == (1e-6, 5000)
    with gpytorch.settings.eval_cg_tolerance(1e-9), gpytorch.settings.max_cg_iterations(9000):
        assert settings.get_cg_limits() == (1e-9, 9000)
    with settings.solver(tolerance=0.01, max_iterations=1000), settings.solver("cg"):
        assert settings.get_cg_limits() == (0.01, 1000)
    with pytest.raises(ValueError, match="tolerance must be positive"), settings.solver(tolerance=0):
        pass


class FailingModel(Model):
    """A model that raises `error` on each call for which `should_fail(call_count, x)` holds."""

    call_count = 0

    def forward(self, x):
        self.call_count += 1
        if self.should_fail(self.call_count, x):
            raise self.error
        return super().forward(x)


def make_failing_model(error, should_fail, row_count=10):
    model = FailingModel(*make_positive_data(row_count), make_warped_t_likelihood())
    model.error = error
    model.should_fail = should_fail
    return model


@pytest.mark.parametrize(
    "run_training", [lambda model: fit(model, starts=3), lambda model: average(model, members=2)]
)
@pytest.mark.parametrize(
    "error", [NameError("typo"), KeyError("key"), RuntimeError("shapes"), ValueError("value")], ids=repr
)
def test_errors_in_forward_are_raised_and_leave_the_model_unchanged(run_training, error):
    model = make_failing_model(error, lambda call_count, x: call_count > 8)
    expected = copy.deepcopy(model.state_dict())
    with pytest.raises(type(error)) as raised:
        run_training(model)
    assert raised.value is error
    assert_close(model.state_dict(), expected, 0)


def test_name_error_on_a_row_subset_is_raised():
    model = make_failing_model(NameError("typo"), lambda call_count, x: len(x) < 170, row_count=170)
    with pytest.raises(NameError):
        fit(model, **SHORT_FIT_OPTIONS)


def test_numerical_failures_do_not_end_a_fit():
    report = fit(make_failing_model(NotPSDError(), lambda call_count, x: call_count % 7 == 0), starts=3)
    assert np.isfinite(report.objective)


@pytest.mark.parametrize(("method", "row_count"), [("bfgs", 170), ("rprop", 10)])
def test_fallback_to_all_rows_is_reported(method, row_count):
    model = make_failing_model(
        RuntimeError("needs all rows"), lambda call_count, x: len(x) < row_count, row_count
    )
    report = fit(model, method=method, **SHORT_FIT_OPTIONS)
    assert "All rows in place of row subsets, after RuntimeError: needs all rows" in report.fallbacks
    assert "needs all rows" in str(report)


def test_fallback_to_sequential_starts_is_reported():
    batchable_model = Model(*make_positive_data(), make_warped_t_likelihood())
    assert fit(batchable_model, starts=2, max_steps=2).fallbacks == ()
    deep_model = DeepModel(*make_positive_data(), make_warped_t_likelihood())
    (fallback,) = fit(deep_model, starts=2, max_steps=2).fallbacks
    assert fallback.startswith("One start at a time")


@pytest.mark.parametrize(
    "value", [[True, False], np.array([True, False]), torch.ones(2) > 0, "False", 0.25], ids=repr
)
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("censor", lambda value: TransportLikelihood(censor=value)),
        ("censor", lambda value: MultitaskTransportLikelihood(2, censor=value)),
        ("censor", lambda value: setattr(FixedNoiseTransportLikelihood(torch.ones(2)), "censor", value)),
        ("drop_outliers", lambda value: TransportLikelihood(drop_outliers=value)),
        ("rotated", lambda value: Gumbel(rotated=value)),
        ("weak_priors", lambda value: fit(None, weak_priors=value)),
        ("averaging", lambda value: TransportRegressor(averaging=value).fit([[0.0]], [1.0])),
        ("noise", lambda value: TransportRegressor().predict_distribution([[0.0]], noise=value)),
    ],
)
def test_flags_take_only_booleans(name, call, value):
    with pytest.raises(TypeError, match=f"{name} must be True or False"):
        call(value)


def test_assigning_the_model_of_a_regressor_takes_effect_or_raises():
    X = np.arange(4.0)[:, None]
    regressor = TransportRegressor(averaging=False, random_state=0).fit(X, X[:, 0] + 1)
    other = TransportRegressor(averaging=False, random_state=0).fit(X, 50 - X[:, 0])
    regressor.averaged_ = average(regressor.model_, members=2, method="laplace")
    with pytest.raises(AttributeError, match="Set averaged_ to None"):
        regressor.model_ = other.model_
    regressor.averaged_ = None
    regressor.model_ = other.model_.train()
    np.testing.assert_array_equal(regressor.predict(X + 0.5), other.predict(X + 0.5))
