"""`save` and `load`: round trips, files of earlier releases, and errors."""

import copy
import inspect
import json
import os
import pickle
import warnings
from functools import cache

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from botorch.models import MultiTaskGP, SingleTaskGP
from botorch.models.transforms.input import Round
from gpytorch.constraints import Interval, Positive
from gpytorch.kernels import ArcKernel, MaternKernel, RBFKernel, ScaleKernel
from gpytorch.priors import LogNormalPrior, NormalPrior
from saved import cases
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.helpers import (
    DeepModel,
    Model,
    assert_close,
    make_positive_data,
    make_warped_t_likelihood,
    predict,
)
from torch import nn
from torch.utils.serialization import config

import gpytorch_transport as gt
from gpytorch_transport import TransportLikelihood, TransportRegressor, bo, load, models, save, transports
from gpytorch_transport.models import ConstantMeanGP
from gpytorch_transport.saving.files import VERSION
from gpytorch_transport.saving.packing import unpack_content
from gpytorch_transport.saving.registry import Registry

CASE_NAMES = [*cases.SELF_CONTAINED_CASES, *cases.USER_CODE_CASES]
OUTPUT_FILES = sorted(cases.SAVED_DIRECTORY.glob("v*/*.json"))
# The attributes that are caches or are used only in a constructor, and so are not compared.
TRANSIENT_ATTRIBUTES = {
    "prediction_strategy",
    "_conditioned",
    "_replicas",
    "_views",
    "zero",
}
TRANSIENT_ATTRIBUTES |= {"_solver_factory"}
TRANSIENT_ATTRIBUTES |= {"_added_loss_terms", "_initial_value", "_transform", "initial_value_untransformed"}


@cache
def get_case(name):
    """Return the object of a case and its outputs. The object is shared between tests."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "y is so far from all other targets")
        obj = cases.build_trained_case(name)
    return obj, cases.compute_outputs(obj)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@cache
def get_class_defaults(cls):
    return dict(inspect.getmembers(cls, lambda member: isinstance(member, bool | tuple | None)))


def to_comparable(value, seen):
    """Convert all attributes of `value` to values that `==` compares. A repeated object becomes its index."""
    if isinstance(value, nn.Module | nn.Parameter):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.dtype, value.shape, value.tolist(), getattr(value, "requires_grad", None)
    if isinstance(value, np.random.RandomState):
        return to_comparable(value.get_state(), seen)
    if isinstance(value, list | tuple):
        return [to_comparable(item, seen) for item in value]
    if isinstance(value, dict):
        compared_keys = (
            key
            for key in value
            if key not in TRANSIENT_ATTRIBUTES and "hook" not in str(key) and "_cache" not in str(key)
        )
        return {key: to_comparable(value[key], seen) for key in sorted(compared_keys)}
    if isinstance(value, torch.distributions.Distribution):
        probe = torch.eye(2) if "LKJ" in type(value).__name__ else torch.full(value.event_shape, 1.0) * 0.999
        probe = probe + isinstance(value, torch.distributions.Pareto | torch.distributions.Uniform)
        return type(value), value.log_prob(probe).tolist()
    if hasattr(value, "__dict__") and (
        isinstance(value, nn.Module) or type(value).__module__.startswith("gpytorch_t")
    ):
        return type(value), to_comparable(get_class_defaults(type(value)) | vars(value), seen)
    if isinstance(value, TransportRegressor):
        return to_comparable(vars(value), seen)
    return "function" if callable(value) else value


def assert_same_state(actual, expected):
    mismatches = list(find_differences(to_comparable(actual, {}), to_comparable(expected, {})))
    assert not mismatches, "\n".join(mismatches)


def find_differences(actual, expected, location=""):
    if isinstance(actual, dict) and isinstance(expected, dict):
        for key in actual | expected:
            yield from find_differences(actual.get(key, "-"), expected.get(key, "-"), f"{location}.{key}")
    elif (
        isinstance(actual, list | tuple)
        and isinstance(expected, list | tuple)
        and len(actual) == len(expected)
    ):
        for pair in zip(actual, expected, strict=True):
            yield from find_differences(*pair, location)
    elif actual != expected:
        yield f"{location}: got {actual}, expected {expected}"


def rewrite_file(path, modify):
    """Apply `change` to a dictionary of the file's entries, its "objects" and its "tensors"."""
    content = torch.load(path)
    expanded = content | json.loads(content["description"])
    modify(expanded)
    description = {key: expanded.pop(key) for key in ("objects", "tensors")}
    torch.save(expanded | {"description": json.dumps(description)}, path)


@pytest.mark.parametrize("name", CASE_NAMES)
def test_round_trip_is_bitwise_exact(name, path):
    obj, expected = get_case(name)
    save(obj, path)
    into = cases.build_load_target(name)
    torch.set_default_dtype(torch.float32)
    rng_state = torch.get_rng_state()
    loaded = load(path, into)
    assert torch.equal(rng_state, torch.get_rng_state())
    torch.set_default_dtype(torch.float64)
    assert into is None or loaded is into
    assert_close(cases.compute_outputs(loaded), expected, tol=0)
    assert_same_state(loaded, obj)


@pytest.mark.parametrize("name", [name for name in cases.SELF_CONTAINED_CASES if "regressor" not in name])
def test_model_of_registered_classes_loads_into_an_instance(name, path):
    obj, expected = get_case(name)
    save(obj, path)
    into = cases.SELF_CONTAINED_CASES[name]()
    cases.compute_outputs(into.eval())  # This populates the caches.
    assert_close(cases.compute_outputs(load(path, into)), expected, tol=0)


def test_remaining_registered_classes_round_trip(path):
    modules = cases.spare_parts()
    save(modules, path)
    assert_same_state(load(path), modules)


@pytest.mark.parametrize(
    "output_file", OUTPUT_FILES, ids=lambda output_file: f"{output_file.parent.name}/{output_file.stem}"
)
def test_file_of_an_earlier_release_reproduces_its_outputs(output_file):
    loaded = load(output_file.with_suffix(".pt"), cases.build_load_target(output_file.stem))
    for actual, expected in zip(
        cases.compute_outputs(loaded), json.loads(output_file.read_text()), strict=True
    ):
        assert_close(
            actual,
            torch.tensor(expected, dtype=actual.dtype),
            1e-4 if "float32" in output_file.stem else 1e-7,
        )


def test_version_1_file_resets_the_inlier_range():
    saved_file = cases.SAVED_DIRECTORY / "v1" / "surrogate.pt"
    into = cases.SELF_CONTAINED_CASES["surrogate"]()
    into.likelihood.usual_range = 1e-6 * into.train_targets[..., :2].sort().values
    assert_close(cases.compute_outputs(load(saved_file, into)), cases.compute_outputs(load(saved_file)))


def test_every_version_and_registered_class_has_a_fixture_file():
    assert {output_file.parent.name for output_file in OUTPUT_FILES} == {f"v{n + 1}" for n in range(VERSION)}
    for file in cases.SAVED_DIRECTORY.glob("v*/spare_parts*.pt"):
        load(file)
    records = [
        record
        for file in cases.SAVED_DIRECTORY.glob("v*/*.pt")
        for record in unpack_content(torch.load(file))[0]
    ]
    registry = Registry()
    registry.find_by_name("bo.SingleTaskTransportGP")
    assert {record["class"] for record in records if "arguments" in record} == set(registry.schemas)


def test_every_exported_class_can_be_saved():
    exported = {
        getattr(package, name)
        for package in (gt, gt.kernels, transports, models, bo)
        for name in package.__all__
    }
    modules = {cls for cls in exported if inspect.isclass(cls) and issubclass(cls, nn.Module)}
    base_classes = {
        cls
        for cls in modules
        if issubclass(cls, gt.TransportExactGP) and cls.forward is gpytorch.Module.forward
    }
    base_classes |= {
        getattr(transports, name) for name in ("Warp", "Transport", "EllipticalCopula", "ArchimedeanCopula")
    }
    registry = Registry()
    registry.find_by_name("bo.SingleTaskTransportGP")
    missing = modules - base_classes - {schema.cls for schema in registry.schemas.values()}
    assert missing == {gt.TransportLeaveOneOutPseudoLikelihood}  # A loss is not part of a model.


def test_loaded_model_fits_like_the_original(path):
    kernel = ScaleKernel(RBFKernel(lengthscale_prior=gpytorch.priors.GammaPrior(3.0, 6.0)))
    model = ConstantMeanGP(*make_positive_data(8), make_warped_t_likelihood(), kernel)
    model.likelihood.copula.requires_grad_(False)
    save(model, path)
    with torch.inference_mode():
        loaded = load(path)
    loaded = pickle.loads(pickle.dumps(loaded))
    for candidate in (model, loaded):
        torch.manual_seed(0)
        candidate.covar_module.base_kernel.sample_from_prior("lengthscale_prior")
        gt.fit(candidate, starts=1, max_steps=3)
    assert_close(loaded.state_dict(), model.state_dict(), tol=0)


def test_loaded_regressor_supports_summary_predict_and_clone(path):
    regressor, _ = get_case("regressor_of_a_table")
    assert regressor.features_.axes.size and len(regressor.outliers_)  # noqa: PT018
    save(regressor, path)
    loaded = load(str(path))
    X, _ = cases.make_regressor_data("regressor_of_a_table")
    assert loaded.summary() == regressor.summary()
    assert np.array_equal(loaded.predict(X), regressor.predict(X))
    assert_same_state(clone(loaded).get_params(), regressor.get_params())
    assert np.array_equal(loaded.predict(X[X.columns[::-1]]), regressor.predict(X))
    save(get_case("regressor")[0], path)
    assert_same_state(
        load(path, into=loaded), get_case("regressor")[0]
    )  # The previous feature names are removed.


def test_unfitted_regressor_round_trips_its_arguments(path):
    bounds = np.array([0.0, np.inf])
    neighbors = np.int64(5)
    regressor = TransportRegressor(
        kernel=None, bounds=bounds, neighbors=neighbors, checkpoint=path.parent / "fit"
    )
    save(regressor, path)
    assert_same_state(load(path), regressor)


def test_inducing_points_load_into_a_model_with_a_different_count(path):
    model, expected = get_case("sparse")
    save(model, path)
    into = type(model)(
        None, None, make_warped_t_likelihood(), MaternKernel(), inducing_points=torch.zeros(1, 2)
    )
    assert_close(cases.compute_outputs(load(path, into)), expected, tol=0)
    assert into.inducing_points.requires_grad


def test_regressor_subclass_loads_only_into_the_same_class(path):
    class CustomRegressor(TransportRegressor):
        pass

    regressor, expected = get_case("regressor_with_own_kernel")
    custom_regressor = CustomRegressor()
    vars(custom_regressor).update(vars(regressor), unit_=np.float64(2.5))
    save(custom_regressor, path)
    with pytest.raises(ValueError, match="holds a CustomRegressor, but into is a TransportRegressor"):
        load(path, TransportRegressor())
    loaded = load(path, CustomRegressor(kernel=cases.build_load_target("regressor_with_own_kernel").kernel))
    assert type(loaded) is CustomRegressor
    assert (loaded.averaging, loaded.unit_) == (False, 2.5)
    assert_close(cases.compute_outputs(loaded), expected, tol=0)


def test_averaged_model_loads_with_its_base_model_as_into(path):
    averaged, expected = get_case("averaged_of_own_class")
    save(averaged, path)
    assert_close(
        cases.compute_outputs(load(path, Model(None, None, TransportLikelihood(warp=transports.BoxCox())))),
        expected,
        tol=0,
    )


def test_load_into_keeps_object_identity_and_applies_the_saved_dtype(path):
    x, y = make_positive_data(8)
    model = Model(x, y, make_warped_t_likelihood(noise_constraint=gpytorch.constraints.Interval(0.1, 0.2)))
    save(model, path)
    likelihood = make_warped_t_likelihood()
    into = Model(None, None, likelihood).float()
    parameters = list(into.parameters())
    load(path, into).eval()
    assert list(map(id, into.parameters())) == list(map(id, parameters))
    assert_close(likelihood(into(x / 2)).median, predict(model, x / 2).median, tol=0)


def test_extra_state_round_trips(path):
    class ExtraStateModel(Model):
        def get_extra_state(self):
            return {"unit": self.unit}

        def set_extra_state(self, state):
            self.unit = state["unit"]

    model = ExtraStateModel(None, None, make_warped_t_likelihood())
    model.unit = "mm"
    save(model, path)
    assert load(path, ExtraStateModel(None, None, make_warped_t_likelihood())).unit == "mm"


def test_file_omits_base_tensor_entries_outside_a_view(path):
    x, y = make_positive_data(8)
    x[4:] = 123.456
    y[1::2] = 123.456
    save(ConstantMeanGP(x[:4], y[::2], make_warped_t_likelihood(), RBFKernel()), path)
    assert np.float64(123.456).tobytes() not in path.read_bytes()
    assert torch.equal(load(path).train_targets, y[::2])


@pytest.mark.parametrize("name", cases.USER_CODE_CASES)
def test_user_defined_code_without_into_raises(name, path):
    save(get_case(name)[0], path)
    with pytest.raises(ValueError, match=r"requires code that is not stored in the file.*into="):
        load(path)


def make_kernel_with_function_prior(nu):
    kernel = MaternKernel(nu)
    kernel.register_prior("coded", NormalPrior(0.0, 1.0), lambda module: module.lengthscale.log())
    return kernel


def make_square_constraint():
    return Positive(torch.square, torch.sqrt)


def make_sum_of_shared_kernel():
    kernel = RBFKernel()
    return kernel + kernel


@pytest.mark.parametrize(
    ("build_saved_kernel", "build_into_kernel", "message"),
    [
        (
            MaternKernel,
            lambda: MaternKernel(0.5),
            "into.covar_module has 0.5 as nu, but the saved object has 2.5",
        ),
        (MaternKernel, RBFKernel, "'RBFKernel' as its class"),
        (RBFKernel, lambda: RBFKernel(ard_num_dims=2), "shape of raw_lengthscale"),
        (lambda: RBFKernel() + RBFKernel(), make_sum_of_shared_kernel, "is shared"),
        (
            lambda: make_kernel_with_function_prior(2.5),
            lambda: make_kernel_with_function_prior(0.5),
            "0.5 as nu",
        ),
        (
            lambda: RBFKernel(lengthscale_constraint=make_square_constraint()),
            RBFKernel,
            "lacks the user-defined function",
        ),
        (
            lambda: ArcKernel(RBFKernel(), torch.ones_like),
            lambda: ArcKernel(RBFKernel()),
            "lacks the user-defined function",
        ),
        (
            lambda: RBFKernel() + RBFKernel(),
            lambda: make_sum_of_shared_kernel() + RBFKernel(),
            "as its submodules",
        ),
    ],
)
def test_mismatched_into_raises_and_is_unchanged(build_saved_kernel, build_into_kernel, message, path):
    likelihood = make_warped_t_likelihood(noise_prior=gpytorch.priors.GammaPrior(2.0, 2.0)).requires_grad_(
        False
    )
    likelihood.noise = 0.3
    save(Model(*make_positive_data(8), likelihood, build_saved_kernel()), path)
    into = Model(*make_positive_data(5), make_warped_t_likelihood(), build_into_kernel()).eval()
    expected = copy.deepcopy(into)
    with pytest.raises(ValueError, match=message):
        load(path, into)
    assert_same_state(into, expected)


def test_into_receives_the_mixing_distribution_but_must_define_function_priors(path):
    def build_model(copula):
        return DeepModel(*make_positive_data(8), TransportLikelihood(copula=transports.ScaleMixture(copula)))

    save(get_case("network")[0], path)
    with pytest.raises(ValueError, match="lacks the prior coded"):
        load(path, build_model(cases.LogNormalMixing()))
    save(build_model(torch.distributions.Gamma(2.0, 2.0)), path)
    assert load(path, build_model(torch.distributions.Gamma(2.0, 3.0))).likelihood.copula.law.rate == 2


def test_constraint_with_a_custom_transform_requires_into(path):
    kernel = RBFKernel(lengthscale_constraint=make_square_constraint()).initialize(lengthscale=2.0)
    save(kernel, path)
    with pytest.raises(ValueError, match="Its Positive requires code"):
        load(path)
    assert (
        load(path, RBFKernel(lengthscale_constraint=make_square_constraint())).lengthscale
        == kernel.lengthscale
    )


def test_into_must_define_an_unregistered_mixing_distribution(path):
    save(transports.ScaleMixture(torch.distributions.Weibull(1.0, 2.0)), path)
    load(path, transports.ScaleMixture(torch.distributions.Weibull(1.0, 2.0)))
    with pytest.raises(ValueError, match="lacks the user-defined function or distribution"):
        load(path, transports.ScaleMixture(torch.distributions.Gamma(2.0, 2.0)))


def test_settings_are_compared_by_value(path):
    save(RBFKernel(ard_num_dims=2), path)
    load(path, RBFKernel(ard_num_dims=np.int64(2)))
    save(Round(categorical_features={0: 2}), path)
    load(path, Round(categorical_features={0: 2}))
    with pytest.raises(ValueError, match="as categorical_features"):
        load(path, Round(categorical_features={0: 3}))


def test_load_replaces_data_dependent_attributes(path):
    class StandardizingModel(Model):
        def __init__(self, x, y):
            super().__init__(x, y, make_warped_t_likelihood())
            self._unit = x.std(0)
            self.middle = {"x": x.mean(0)}
            self.spare_prior = NormalPrior(y.mean(), 1.0)

        def forward(self, x):
            return super().forward((x - self.middle["x"]) / self._unit)

    model = StandardizingModel(*make_positive_data(8)).eval()
    save(model, path)
    loaded = load(path, StandardizingModel(*make_positive_data(5)))
    assert_same_state(loaded, model)
    assert_close(cases.compute_outputs(loaded), cases.compute_outputs(model), tol=0)


def test_aliased_parameter_remains_one_object(path):
    def build_model():
        x, y = make_positive_data(8)
        x = nn.Parameter(x)
        model = Model(x, y, make_warped_t_likelihood())
        model.latent_inputs = x
        model.network = nn.GRU(2, 2)
        return model

    model = build_model()
    save(model, path)
    loaded = load(path, build_model())
    assert loaded.train_inputs[0] is loaded.latent_inputs
    gradients = [
        torch.autograd.grad(module.network(torch.ones(1, 2))[0].sum(), module.network.bias_ih_l0)
        for module in (loaded, model)
    ]
    assert_close(*gradients, tol=0)


def test_layers_with_custom_constraints_and_priors_round_trip(path):
    rescale = transports.Rescale()
    rescale.register_prior("unit_prior", NormalPrior(0.0, 1.0), "unit")
    layers = nn.ModuleList(
        [
            transports.BoxCox(0.3, power_constraint=Interval(0.2, 0.4, transform=None)),
            transports.StudentT(6.0, df_constraint=Interval(5.5, 9.0, transform=None)),
            rescale,
        ]
    )
    save(layers, path)
    assert_same_state(load(path), layers)


def test_unregistered_prior_receives_the_saved_values(path):
    class CustomPrior(LogNormalPrior):
        pass

    save(RBFKernel(lengthscale_prior=CustomPrior(1.0, 2.0)), path)
    prior = load(path, RBFKernel(lengthscale_prior=CustomPrior(0.0, 1.0))).lengthscale_prior
    assert_close(prior.log_prob(torch.tensor(3.0)), LogNormalPrior(1.0, 2.0).log_prob(torch.tensor(3.0)))


def test_upstream_botorch_models_round_trip(path):
    def build_model():
        x, y = make_positive_data(8)
        return MultiTaskGP(torch.cat([x / 2, torch.arange(8)[:, None] % 2], -1), y[:, None], -1)

    model = build_model()
    save(model, path)
    x, y = make_positive_data(3)
    assert_close(load(path, build_model()).posterior(x).mean, model.posterior(x).mean, tol=0)
    model = SingleTaskGP(x / 2, y[:, None], likelihood=gpytorch.likelihoods.GaussianLikelihood())
    save(model, path)
    assert_same_state(load(path), model)


def test_load_into_averaged_model_removes_its_previous_samples(path):
    averaged, _ = get_case("averaged")
    name = averaged.names[-1]
    reduced = gt.AveragedModel(
        averaged.model, {name: list(averaged.draws.buffers())[-1]}, averaged.log_weights
    )
    save(reduced, path)
    assert_same_state(load(path, copy.deepcopy(averaged)), reduced)


def test_tensors_round_trip_with_their_strides_and_separate_storage(path):
    module = nn.Module()
    square = torch.rand(3, 3)
    tensors = [square.T, square[:, 1], square[0].expand(2, 3), square[:0], square[1, 1], square > 0.5]
    tensors += [square.bfloat16(), torch.tensor([1j]).conj(), torch.tensor([2**62 + 1]), square.to_sparse()]
    for index, tensor in enumerate(tensors):
        module.register_buffer(str(index), tensor)
    save(module, path)
    with warnings.catch_warnings(action="ignore"):  # Torch warns when it validates sparse tensors.
        loaded = list(load(path).buffers())
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0, check_stride=True)
    assert loaded[0].untyped_storage().nbytes() == square.nbytes


def test_user_defined_regressor_arguments_are_matched_in_order(path):
    def build_regressor(kernel):
        warp = transports.BoxCox(power_constraint=make_square_constraint())
        return TransportRegressor(kernel=kernel, warp=warp, averaging=False, random_state=0)

    def make_custom_constraint_kernel():
        return RBFKernel(lengthscale_constraint=Positive(lambda x: (2 * x).exp(), lambda x: x.log() / 2))

    X, y = cases.make_regressor_data("regressor")
    regressor = build_regressor(make_custom_constraint_kernel()).fit(X, y)
    save(regressor, path)
    assert np.array_equal(
        load(path, build_regressor(make_custom_constraint_kernel())).predict(X), regressor.predict(X)
    )
    save(get_case("regressor_with_own_kernel")[0], path)
    into = TransportRegressor(kernel=cases.OwnKernel())
    with pytest.raises(ValueError, match="too few instances of the class OwnKernel"):
        load(path, into)
    assert not hasattr(into, "model_")


def test_regressor_loads_into_a_pipeline_step(path):
    X, _ = cases.make_regressor_data("regressor")
    regressor = get_case("regressor")[0]
    scaler = StandardScaler().fit(X)
    save(regressor, path)
    pipeline = make_pipeline(scaler, TransportRegressor())
    load(path, into=pipeline[-1])
    assert np.array_equal(pipeline.predict(X), regressor.predict(scaler.transform(X)))


def test_series_bounds_and_pcg64_random_state_load_without_into(path):
    state = np.random.RandomState(np.random.PCG64(0))
    save(TransportRegressor(bounds=pd.Series([1.0, 3.0]).agg(["min", "max"]), random_state=state), path)
    loaded = load(path)
    assert (loaded.bounds, loaded.random_state.rand()) == ((1.0, 3.0), state.rand())


class ExecutablePickle:
    """Creates the file `marker_path` if it is unpickled."""

    def __init__(self, marker_path):
        self.marker_path = marker_path

    def __reduce__(self):
        return self.marker_path.touch, ()


def flip_target_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(load(path).train_targets.numpy().tobytes())] ^= 1
    path.write_bytes(data)


def set_directory_attribute(path):
    data = bytearray(path.read_bytes())
    data[data.rindex(b"archive/data/0") - 8] ^= 0x10  # The ZIP central directory has no checksum.
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (flip_target_bit, "damaged"),
        (set_directory_attribute, "damaged"),
        (lambda path: path.write_text("x,y\n1,2\n"), "not a model saved by"),
        (lambda path: torch.save(load(path).state_dict(), path), "not a model saved by"),
        (
            lambda path: rewrite_file(
                path, lambda content: content.update(trap=ExecutablePickle(path.with_name("ran")))
            ),
            "not a model saved",
        ),
        (
            lambda path: rewrite_file(path, lambda content: content.update(version=VERSION + 1)),
            f"version {VERSION + 1}.*Upgrade",
        ),
        (
            lambda path: rewrite_file(
                path, lambda content: content["objects"][0].update({"class": "pathlib.Path"})
            ),
            "unknown class",
        ),
        (
            lambda path: rewrite_file(path, lambda content: content["objects"][0]["state"].update(new=1)),
            "unknown state",
        ),
        (
            lambda path: rewrite_file(
                path, lambda content: content["objects"][0]["buffers"].update(new=None)
            ),
            "lacks the buffer",
        ),
        (
            lambda path: rewrite_file(
                path, lambda content: content["objects"][0]["arguments"].update(new={"a": 1})
            ),
            "unknown kind",
        ),
        (
            lambda path: rewrite_file(path, lambda content: content["objects"][0]["arguments"].update(new=1)),
            "later release",
        ),
        (lambda path: rewrite_file(path, lambda content: content["objects"].pop()), "damaged"),
    ],
)
def test_invalid_file_raises_with_its_path(corrupt_file, message, path):
    save(get_case("deep")[0], path)
    corrupt_file(path)
    with pytest.raises(ValueError, match=f"model.pt.*{message}"):
        load(path)
    assert list(path.parent.iterdir()) == [path]


def test_failed_save_preserves_the_existing_file(path, monkeypatch):
    def raise_disk_full(content, file):
        file.write(b"PK")
        raise OSError("No space left on device")

    model = get_case("deep")[0]
    save(model, path)
    original_bytes = path.read_bytes()
    with pytest.raises(TypeError, match="obj must be a TransportRegressor or a model"):
        save(path, model)
    monkeypatch.setattr(torch, "save", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        save(model, path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == {path: original_bytes}


def test_save_follows_a_symlink_to_a_long_file_name(path):
    target = path.with_name("a" * 250)
    path.symlink_to(target)
    model = get_case("deep")[0]
    save(model, path)
    assert path.is_symlink()
    assert_same_state(load(target), model)


@pytest.mark.parametrize(
    ("prepare_path", "error", "message"),
    [
        (lambda path: path.parent.rmdir(), FileNotFoundError, "does not exist"),
        (lambda path: path.mkdir(), IsADirectoryError, "not a file"),
        (lambda path: os.mkfifo(path), OSError, "not a file"),
        (lambda path: path.touch(0o444), PermissionError, "read-only"),
    ],
)
def test_unwritable_path_raises(prepare_path, error, message, path):
    prepare_path(path)
    with pytest.raises(error, match=f"model.pt .*{message}"):
        save(get_case("deep")[0], path)


@pytest.mark.parametrize("setting", [{"save.compute_crc32": False}, {"load.mmap": True}])
def test_round_trip_is_independent_of_torch_serialization_settings(setting, path):
    with config.patch(setting):
        model = get_case("deep")[0]
        save(model, path)
        assert_same_state(load(path), model)


def test_save_removes_the_temporary_file_of_a_killed_save(tmp_path, monkeypatch):
    path = tmp_path / "model[1].pt"
    unrelated = tmp_path / f".{path.name}.backup"
    unrelated.touch()
    with monkeypatch.context() as patch:  # A killed process neither renames nor removes its file.
        patch.setattr(type(path), "replace", lambda *_: None)
        patch.setattr(type(path), "unlink", lambda *_, **__: None)
        save(get_case("sparse")[0], path)
    assert len(list(tmp_path.iterdir())) == 2
    save(get_case("sparse")[0], path)
    assert set(tmp_path.iterdir()) == {path, unrelated}


@pytest.mark.parametrize("is_running", [False, True])
def test_save_removes_another_paths_temporary_file_only_if_its_process_ended(
    is_running, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "replace", lambda *_: None)
        patch.setattr(type(tmp_path), "unlink", lambda *_, **__: None)
        save(get_case("sparse")[0], tmp_path / "first.pt")
    monkeypatch.setattr("psutil.pid_exists", lambda pid: is_running and pid == os.getpid())
    save(get_case("sparse")[0], tmp_path / "second.pt")
    assert len(list(tmp_path.iterdir())) == 1 + is_running


def test_save_completes_when_a_concurrent_save_removes_its_temporary_file(path, monkeypatch):
    fsync = os.fsync

    def save_concurrently(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        save(get_case("neighbors")[0], path)

    monkeypatch.setattr(os, "fsync", save_concurrently)
    save(get_case("sparse")[0], path)
    assert type(load(path)) is type(get_case("sparse")[0])
    assert list(path.parent.iterdir()) == [path]
