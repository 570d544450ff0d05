"""The `ExactGP` interface of the exact model: training, batches, fantasies, copies and dtypes."""

import copy
import io
import pickle

import gpytorch
import pytest
import torch
from gpytorch import kernels, means
from gpytorch.distributions import MultivariateNormal
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from support.helpers import (
    Model,
    assert_close,
    compute_model_log_density,
    compute_objective,
    compute_value_and_gradients,
    make_positive_data,
    make_warped_t_likelihood,
    predict,
)

from gpytorch_transport import TransportExactGP, TransportLeaveOneOutPseudoLikelihood, TransportLikelihood
from gpytorch_transport.transports import Affine, BoxCox, Logit, SinhArcsinh, StudentT


def train_with_adam(model, step_count):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(step_count):
        optimizer.zero_grad()
        (-compute_objective(model).sum()).backward()
        optimizer.step()


def test_adam_loop_recovers_the_warp_and_gives_calibrated_intervals():
    x = torch.rand(1500, 1) * 6
    y = torch.as_tensor(special.inv_boxcox((3 + 2 * x[:, 0].sin() + 0.4 * torch.randn(1500)).numpy(), 0.2))
    model = Model(x[:300], y[:300], TransportLikelihood(warp=BoxCox(), copula=StudentT()))
    train_with_adam(model, 200)
    assert model.likelihood.warp.power.item() == pytest.approx(0.2, abs=0.08)
    lower, upper = predict(model, x[300:]).quantile([0.05, 0.95])
    assert ((lower < y[300:]) & (y[300:] < upper)).double().mean() == pytest.approx(0.9, abs=0.04)


@given(st.integers(1, 12), st.integers(0, 1000))
def test_results_are_invariant_to_row_order(row_count, seed):
    torch.manual_seed(seed)
    x, y = make_positive_data(row_count)
    order = torch.randperm(row_count)
    test_x = torch.rand(2, 2)
    first = Model(x, y, make_warped_t_likelihood())
    second = Model(x[order], y[order], make_warped_t_likelihood())
    assert_close(compute_value_and_gradients(first), compute_value_and_gradients(second))
    assert_close(predict(first, test_x).quantile(0.9), predict(second, test_x).quantile(0.9))


@pytest.mark.parametrize("row_count", [8, 200])
@pytest.mark.parametrize(
    "batched", ["data", "kernel", "noise", "warp", "copula", "data kernel noise warp copula"]
)
def test_batch_element_equals_unbatched_model(batched, row_count):
    x, y = make_positive_data(row_count, batch=[2])
    test_x, test_y = make_positive_data(row_count + 1)

    def build_model(index):
        def select_value(component, values):
            return torch.tensor(values)[index if component in batched else 0]

        def get_shape(component):
            return select_value(component, [0, 0]).shape

        warp = BoxCox(select_value("warp", [0.3, 0.8]), batch_shape=get_shape("warp"))
        copula = StudentT(select_value("copula", [4.0, 9.0]), batch_shape=get_shape("copula"))
        likelihood = TransportLikelihood(batch_shape=get_shape("noise"), warp=warp, copula=copula)
        likelihood.noise = select_value("noise", [[0.1], [0.3]])
        kernel = kernels.RBFKernel(batch_shape=get_shape("kernel")).initialize(
            lengthscale=select_value("kernel", [[[0.5]], [[1.5]]])
        )
        data_index = index if "data" in batched else 0
        model = Model(x[data_index], y[data_index], likelihood, kernel)
        warp.unshifted_joint.fill_(0.1)
        return model

    def compute_results(model):
        value = compute_objective(model)
        prediction = predict(model, test_x)
        return (
            value,
            prediction.mean,
            prediction.quantile(0.9),
            prediction.log_prob(test_y),
            model.leave_one_out().quantile(0.9),
        )

    batched_model = build_model(slice(None))
    assert_close(
        [result[1] for result in compute_results(batched_model)], list(compute_results(build_model(1))), 1e-7
    )
    assert predict(batched_model, test_x).sample([3]).shape == (3, 2, row_count + 1)
    assert all(gradient.isfinite().all() for gradient in compute_value_and_gradients(batched_model).values())


def test_set_train_data_equals_a_new_model():
    x, y = make_positive_data(9)
    test_x = torch.rand(3, 2)
    model = Model(*make_positive_data(5), TransportLikelihood(warp=BoxCox(), copula=StudentT()))
    predict(model, test_x)
    y[2] = 0
    model.set_train_data(x, y, strict=False)
    new_model = Model(x, y, TransportLikelihood(warp=BoxCox(), copula=StudentT()))
    assert model.train_targets is y
    assert_close(predict(model, test_x).mean, predict(new_model, test_x).mean)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    ("input_batch", "target_batch"), [((), ()), ((), (3,)), ((3,), (3,)), ((2,), (3, 2))]
)
@pytest.mark.parametrize("kernel", [kernels.MaternKernel, kernels.LinearKernel])
def test_fantasies_equal_a_model_of_all_rows(kernel, input_batch, target_batch, cached):
    x, y = make_positive_data(200)
    test_x = torch.rand(4, 2)
    extra_x = torch.rand(*input_batch, 2, 2)
    extra_y = torch.rand(*target_batch, 2)
    model = Model(x, y, make_warped_t_likelihood(), kernel()).eval()
    if cached:
        model(test_x)
    fantasy = model.get_fantasy_model(extra_x, extra_y)
    all_x = torch.cat([x.expand(*target_batch, -1, -1), extra_x.expand(*target_batch, -1, -1)], -2)
    full_model = Model(
        all_x, torch.cat([y.expand(*target_batch, -1), extra_y], -1), make_warped_t_likelihood(), kernel()
    )
    assert_close(predict(fantasy, test_x).quantile(0.9), predict(full_model, test_x).quantile(0.9))
    assert_close(compute_objective(fantasy), compute_objective(full_model))
    assert model.train_targets is y
    assert fantasy.likelihood is not model.likelihood


def test_fantasies_are_differentiable_in_the_new_rows():
    model = Model(*make_positive_data(6), make_warped_t_likelihood())
    test_x = torch.rand(2, 2)
    predict(model, test_x)
    new_rows = [tensor.requires_grad_() for tensor in make_positive_data(2)]
    assert torch.autograd.gradcheck(
        lambda x, y: model.get_fantasy_model(x, y).get_fantasy_model(x + 1, y)(test_x).quantile(0.9), new_rows
    )


def test_predictions_reuse_the_factorization_and_support_repeated_backward_passes():
    model = Model(*make_positive_data(), make_warped_t_likelihood())
    x = torch.rand(2, 2, requires_grad=True)
    first = torch.autograd.grad(predict(model, x).mean.sum(), x)
    factor = model.prediction_strategy.factor
    assert_close(torch.autograd.grad(predict(model, x).mean.sum(), x), first)
    assert model.prediction_strategy.factor is factor


def make_layered_model(x, y):
    prior = gpytorch.priors.GammaPrior(2.0, 3.0)
    return Model(
        x, y, TransportLikelihood(warp=[BoxCox(power_prior=prior), SinhArcsinh()], copula=StudentT(7.0))
    )


def test_loaded_copied_and_pickled_models_give_equal_predictions():
    x, y = make_positive_data()
    test_x = torch.rand(3, 2, requires_grad=True)
    model = make_layered_model(x, y)
    loaded = make_layered_model(x, y)
    file = io.BytesIO()
    train_with_adam(model, 3)
    expected = predict(model, test_x).mean
    torch.save(model.state_dict(), file)
    predict(loaded, test_x)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(predict(other, test_x).mean, expected)


def test_a_state_dict_of_the_first_release_loads():
    """Saved models depend on these names and meanings. Changing one needs a migration."""
    saved = {
        "noise_covar.raw_noise": [-1.0],
        "warp.0.raw_power": [0.0],
        "warp.0.fixed_shift": [0.25],
        "warp.0.unshifted_joint": [0.25],
        "warp.1.raw_scale": [1.0],
        "warp.1.raw_shift": [-0.5],
        "warp.2.raw_skew": [0.2],
        "warp.2.raw_tail": [0.5],
        "warp.3.fixed_lower": [-9.0],
        "warp.3.fixed_upper": [9.0],
        "warp.3.fixed_margin": [0.0],
        "copula.fixed_df": [6.0],
    }
    likelihood = TransportLikelihood(warp=[BoxCox(), Affine(), SinhArcsinh(), Logit()], copula=StudentT())
    likelihood.load_state_dict({name: torch.tensor(value) for name, value in saved.items()})
    power, scale, tail, noise = torch.tensor([0.0, 1.0, 0.5, -1.0]).exp().log1p()
    inner = torch.sinh(tail * torch.asinh(scale * (2.25**power - 1) / power - 0.5) - 0.2)
    assert_close(likelihood.warp.to_latent(torch.tensor([2.0]))[0], torch.log((inner + 9) / (9 - inner)))
    assert_close((likelihood.noise[0], likelihood.copula.df[0]), (noise + 1e-4, torch.tensor(6.0)))


def test_independent_model_list_matches_its_submodels():
    models = [Model(*make_positive_data(row_count), make_warped_t_likelihood()) for row_count in (6, 9)]
    test_x = torch.rand(3, 2)
    model_list = gpytorch.models.IndependentModelList(*models)
    mll = gpytorch.mlls.SumMarginalLogLikelihood(model_list.likelihood, model_list)
    assert_close(
        mll(model_list(*model_list.train_inputs), model_list.train_targets),
        (compute_objective(models[0]) + compute_objective(models[1])) / 2,
    )
    model_list.eval()
    assert_close(
        [prediction.mean for prediction in model_list.likelihood(*model_list(test_x, test_x))],
        [predict(model, test_x).mean for model in models],
    )
    fantasy = model_list.get_fantasy_model([test_x, test_x], [torch.ones(3), torch.ones(3)])
    assert [len(targets) for targets in fantasy.train_targets] == [9, 12]


class DeepModel(Model):
    def __init__(self, x, y):
        super().__init__(x, y, make_warped_t_likelihood())
        self.network = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))

    def forward(self, x):
        return super().forward(self.network(x))


@pytest.mark.parametrize("row_count", [15, 200])
def test_deep_kernel_has_correct_gradients_and_predictions(row_count):
    x, y = make_positive_data(row_count + 3)
    model = DeepModel(x[:row_count], y[:row_count])
    assert torch.autograd.gradcheck(
        lambda *_: compute_objective(model), tuple(model.parameters()), fast_mode=True
    )
    expected = compute_model_log_density(model, x, y) - compute_model_log_density(
        model, x[:row_count], y[:row_count]
    )
    assert_close(predict(model, x[row_count:]).log_prob(y[row_count:]), expected)


def test_model_accepts_task_indices_as_second_input():
    class HadamardModel(TransportExactGP):
        def __init__(self, inputs, y):
            super().__init__(inputs, y, make_warped_t_likelihood())
            self.data_kernel = kernels.RBFKernel()
            self.task_kernel = kernels.IndexKernel(2)

        def forward(self, x, task):
            return MultivariateNormal(x.new_zeros(len(x)), self.data_kernel(x).mul(self.task_kernel(task)))

    x, y = make_positive_data(9)
    task = torch.arange(9).unsqueeze(-1) % 2
    model = HadamardModel((x[:6], task[:6]), y[:6])
    train_log_density = compute_objective(model) * 6
    conditional = model.likelihood(model.eval()(x[6:], task[6:])).log_prob(y[6:])
    assert_close(
        compute_objective(model.get_fantasy_model([x[6:], task[6:]], y[6:])) * 9,
        train_log_density + conditional,
    )


def test_leave_one_out_equals_conditioning_on_the_other_rows():
    x, y = make_positive_data(7)
    model = Model(x, y, make_warped_t_likelihood())
    predictions = []
    for index in range(7):
        keep_mask = torch.arange(7) != index
        reduced_model = Model(x[keep_mask], y[keep_mask], make_warped_t_likelihood())
        predictions.append(predict(reduced_model, x[index : index + 1]))
    marginals = model.leave_one_out()
    assert_close(marginals.quantile(0.9), torch.cat([prediction.quantile(0.9) for prediction in predictions]))
    assert_close(marginals.mean, torch.cat([prediction.mean for prediction in predictions]), 1e-7)
    score = torch.stack(
        [prediction.log_prob(y[index : index + 1]) for index, prediction in enumerate(predictions)]
    ).mean()
    assert_close(compute_objective(model, TransportLeaveOneOutPseudoLikelihood), score)
    assert torch.autograd.gradcheck(
        lambda *_: compute_objective(model, TransportLeaveOneOutPseudoLikelihood), tuple(model.parameters())
    )


def test_the_prior_in_eval_mode_is_in_data_units():
    x, y = make_positive_data(5)
    with_data = Model(*make_positive_data(), make_warped_t_likelihood())
    without_data = Model(None, None, make_warped_t_likelihood())
    with gpytorch.settings.prior_mode():
        assert_close(predict(with_data, x).log_prob(y), compute_model_log_density(with_data, x, y))
    assert_close(predict(without_data, x).log_prob(y), compute_model_log_density(without_data, x, y))


@pytest.mark.parametrize("row_count", [20, 300, 600])
@pytest.mark.parametrize("kernel", [kernels.MaternKernel, lambda: kernels.RQKernel() + kernels.RBFKernel()])
@pytest.mark.parametrize(("model_dtype", "dtype"), [(torch.float32,) * 2, (torch.float32, torch.float64)])
def test_float32_model_is_close_to_float64_model(model_dtype, dtype, kernel, row_count):
    x, y = make_positive_data(row_count)
    test_data = make_positive_data(row_count + 1)

    def compute_results(model, x, y):
        value = compute_objective(model)
        prediction = predict(model, x)
        gradients = torch.cat(
            [
                gradient.flatten().to(x.dtype)
                for gradient in torch.autograd.grad(value, list(model.parameters()))
            ]
        )
        base_samples = torch.ones(row_count + 2)
        summaries = (
            prediction.mean,
            prediction.variance,
            prediction.quantile(0.9),
            prediction.cdf(y),
            prediction.log_prob(y),
        )
        return [
            value,
            gradients,
            *summaries,
            prediction.sample(base_samples=base_samples),
            prediction.covariance_matrix[0],
        ]

    expected = compute_results(Model(x, y, make_warped_t_likelihood(), kernel()), *test_data)
    torch.set_default_dtype(model_dtype)
    actual = compute_results(
        Model(x.to(dtype), y.to(dtype), make_warped_t_likelihood(), kernel(), means.ConstantMean()),
        *(tensor.to(dtype) for tensor in test_data),
    )
    assert_close(actual, [value.to(dtype) for value in expected], 2e-3 if dtype == torch.float32 else 1e-5)


def test_dtype_change_invalidates_the_prediction_cache():
    model = Model(*make_positive_data(), make_warped_t_likelihood())
    x = torch.rand(3, 2)
    expected = predict(model, x).mean
    assert_close(predict(model.float(), x.float()).mean, expected.float(), 1e-4)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_counts_give_the_same_result_in_any_dtype(dtype):
    x = torch.rand(15, 1)
    y = torch.poisson(torch.full([15], 2.0))
    test_x = torch.rand(3, 1)
    reference, converted = (
        Model(x, targets, TransportLikelihood(warp=BoxCox())) for targets in (y, y.to(dtype))
    )
    assert_close(compute_value_and_gradients(converted), compute_value_and_gradients(reference))
    assert_close(
        predict(converted, test_x).log_prob(y[:3].to(dtype)), predict(reference, test_x).log_prob(y[:3])
    )


def test_cached_warp_snapshot_is_invalidated_by_parameter_changes():
    model = Model(*make_positive_data(), make_warped_t_likelihood())
    test_x = torch.rand(3, 2)
    with torch.no_grad():
        first = predict(model, test_x)
        original_mean = first.mean
        model.likelihood.warp.power = 0.9
        assert (model.likelihood(model(test_x)).mean != original_mean).all()
        model.likelihood.warp.power = 0.4
        assert_close(first.median, model.likelihood(model(test_x)).median)
    (gradient,) = torch.autograd.grad(model(test_x).median.sum(), model.likelihood.warp.raw_power)
    assert gradient != 0
