"""Results on a GPU equal those on the CPU. These tests are skipped without a GPU."""

import copy

import pytest
import torch
from botorch import acquisition
from botorch.generation import MaxPosteriorSampling
from botorch.optim import optimize_acqf
from matplotlib.figure import Figure
from saved import cases
from support.bo_helpers import fit_surrogate, make_skewed_data
from support.helpers import (
    Model,
    assert_close,
    compute_value_and_gradients,
    make_positive_data,
    make_warped_t_likelihood,
    predict,
)
from test_devices import (
    MODEL_BUILDERS,
    compute_all_results,
    compute_archimedean_results,
    evaluate_acquisitions,
    fit_and_predict_average,
    make_archimedean_model,
    make_likelihood_options,
    make_spectral_mixture_model,
)

from gpytorch_transport import TransportLikelihood, fit, load, metrics, plots, save, settings
from gpytorch_transport._core.chunks import get_chunk_sizes
from gpytorch_transport.bo import SingleTaskTransportGP
from gpytorch_transport.transports import BoxCox, Clayton, Frank, Gumbel, StudentT

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

BUILDERS = {
    name: build
    for name, build in (cases.SELF_CONTAINED_CASES | cases.USER_CODE_CASES).items()
    if "regressor" not in name
}


def move_to_gpu(values):
    return [value.cuda() for value in values]


@pytest.mark.parametrize("make_model", MODEL_BUILDERS.values(), ids=MODEL_BUILDERS)
def test_cuda_equals_cpu(make_model):
    model = make_model()
    gpu_model = copy.deepcopy(model).to("cuda")
    assert_close(
        compute_all_results(gpu_model), [result.cuda() for result in compute_all_results(model)], 1e-6
    )


def test_gradients_with_several_tiles_match_cpu():
    row_count = int(get_chunk_sizes().gpu_tile_entries ** 0.5)
    model = Model(*make_positive_data(row_count), TransportLikelihood(**make_likelihood_options()))
    expected = compute_value_and_gradients(model)
    assert_close(
        compute_value_and_gradients(model.cuda()),
        {name: value.cuda() for name, value in expected.items()},
        1e-7,
    )


def test_conjugate_gradients_match_cpu():
    model = MODEL_BUILDERS["autograd"]().eval()
    x = torch.rand(4, 2)
    expected = model(x).quantile(0.9)
    with settings.solver("cg"):
        assert_close(model.cuda()(x.cuda()).quantile(0.9).cpu(), expected, 1e-4)


@pytest.mark.parametrize(
    "make_model",
    [make_spectral_mixture_model, *map(MODEL_BUILDERS.get, ["closed_form", "neighbors", "inducing"])],
)
def test_fit_and_average_match_cpu(make_model):
    model = make_model()
    gpu_results = fit_and_predict_average(copy.deepcopy(model).cuda())
    # The tolerance is large, because rounding changes the hyperparameter samples.
    assert_close([result.cpu() for result in gpu_results], fit_and_predict_average(model), 0.5)


def test_acquisitions_match_cpu():
    x, y = make_skewed_data(m=2)
    assert_close(
        [value.cpu() for value in evaluate_acquisitions(x.cuda(), y.cuda())],
        evaluate_acquisitions(x, y),
        1e-5,
    )


@pytest.mark.parametrize("family", [Clayton, Gumbel, Frank])
def test_archimedean_model_matches_cpu(family):
    model = make_archimedean_model(family)
    assert_close(
        [value.cpu() for value in compute_archimedean_results(copy.deepcopy(model).cuda())],
        compute_archimedean_results(model),
        1e-6,
    )


@pytest.mark.parametrize("name", BUILDERS)
def test_outputs_are_unchanged_by_device_move_save_and_load(name, tmp_path):
    model = cases.build_trained_case(name)
    path = tmp_path / "model.pt"
    expected = cases.compute_outputs(model)  # This fills the caches with CPU tensors.
    tolerance = 1e-4 if "float32" in name else 1e-7
    assert_close(cases.compute_outputs(model.to("cuda")), move_to_gpu(expected), tolerance)
    save(model, path)
    assert_close(cases.compute_outputs(load(path, cases.build_load_target(name))), expected, tolerance)
    assert_close(
        cases.compute_outputs(load(path, BUILDERS[name]().to("cuda"))), move_to_gpu(expected), tolerance
    )


@pytest.mark.parametrize("name", BUILDERS)
def test_model_can_be_constructed_from_gpu_data(name, monkeypatch):
    expected = cases.compute_outputs(BUILDERS[name]().eval())
    monkeypatch.setattr(
        cases, "make_positive_data", lambda *args, **kwargs: move_to_gpu(make_positive_data(*args, **kwargs))
    )
    torch.manual_seed(0)
    model = BUILDERS[name]().to("cuda").eval()
    assert_close(cases.compute_outputs(model), move_to_gpu(expected), 1e-4 if "float32" in name else 1e-7)


@pytest.mark.parametrize("name", ["dense", "closed_form", "censored", "neighbors", "inducing"])
def test_float32_is_close_to_float64(name):
    model = MODEL_BUILDERS[name]()
    x = torch.rand(5, 2)
    expected = [compute_value_and_gradients(model)["value"], predict(model, x).mean]
    model.float().cuda()
    actual = [compute_value_and_gradients(model)["value"], predict(model, x.float().cuda()).mean]
    assert_close(actual, [value.float().cuda() for value in expected], 2e-3)


@pytest.mark.parametrize("point_count", [300, 1500])
@pytest.mark.parametrize("is_averaged", [False, True])
def test_metrics_at_many_points_match_cpu(point_count, is_averaged):
    def compute_scores(model, x, y):
        prediction = model.likelihood(model(x))
        names = [name for name in metrics.__all__ if name != "tail_dependence"]
        return [prediction.log_prob(y), *(getattr(metrics, name)(prediction, y) for name in names)]

    model = Model(*make_positive_data(), make_warped_t_likelihood()).eval()
    data = make_positive_data(point_count)
    model = cases.make_averaged_model(model) if is_averaged else model
    expected = compute_scores(model, *data)
    assert_close(compute_scores(model.cuda(), *move_to_gpu(data)), move_to_gpu(expected), 1e-5)


def test_plotted_lines_match_cpu():
    def get_plotted_lines(model):
        (x,) = model.train_inputs
        y = model.train_targets
        axes = Figure().subplots(3)
        prediction = predict(model, x + 0.1)
        plots.prediction(x, prediction, observed=(x, y), ax=axes[0])
        plots.warp(model, ax=axes[1])
        plots.calibration(prediction, y, ax=axes[2])
        return [torch.tensor(ax.lines[0].get_xydata()) for ax in axes]

    model = Model(*make_positive_data(d=1), make_warped_t_likelihood())
    assert_close(get_plotted_lines(copy.deepcopy(model).cuda()), get_plotted_lines(model), 1e-6)


def test_fit_downweights_an_extreme_outlier_and_resumes_from_checkpoint(tmp_path):
    def fit_and_predict_median(x, y, **options):
        model = Model(x, y, TransportLikelihood(warp=BoxCox())).to(x)
        with pytest.warns(UserWarning, match=r"row\(s\) \[7\]"):
            fit(model, starts=1, **options)
        return model(x[:5] + 0.1).median

    x, y = make_positive_data(40)
    y[7] *= 1e6
    initial, resumed = (
        fit_and_predict_median(x.cuda(), y.cuda(), checkpoint=tmp_path / "fit.pt") for _ in range(2)
    )
    assert_close(initial, resumed, 1e-9)
    assert_close(initial, fit_and_predict_median(x, y).cuda(), 1e-2)


@pytest.mark.filterwarnings("ignore:Optimization failed")
@pytest.mark.parametrize(
    "options", [{}, {"warp": BoxCox(), "copula": StudentT()}], ids=["default", "warp_and_copula"]
)
def test_acquisition_optimization_finds_the_maximum(options):
    x, y = move_to_gpu(make_skewed_data(20))
    model = fit_surrogate(SingleTaskTransportGP(x, -1 / y, **options))
    bounds = x.new_tensor([[0, 0], [1, 1]])
    for function, q in [
        (acquisition.LogExpectedImprovement(model, (-1 / y).max()), 1),
        (acquisition.qLogNoisyExpectedImprovement(model, x), 2),
    ]:
        candidates, _ = optimize_acqf(function, bounds, q, 2, 32, options={"maxiter": 20})
        assert candidates.device == x.device
        assert (candidates - 0.4).norm(dim=-1).min() < 0.2
    assert (MaxPosteriorSampling(model)(torch.rand(300, 2).cuda(), 5).mean(0) - 0.4).norm() < 0.2


@pytest.mark.parametrize("name", ["neighbors", "inducing"])
def test_distributed_training_works_with_nccl(name, tmp_path):
    model = MODEL_BUILDERS[name]().cuda()
    expected = compute_value_and_gradients(model)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    try:
        with settings.distributed():
            assert_close(compute_value_and_gradients(model), expected)
            fit(model, starts=2, max_steps=4)
            assert compute_value_and_gradients(model)["value"] > expected["value"]
    finally:
        torch.distributed.destroy_process_group()
