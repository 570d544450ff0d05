"""The surrogate in Ax studies, and its registration with Ax."""

import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from gpytorch_transport import TransportLeaveOneOutPseudoLikelihood, TransportLikelihood
from gpytorch_transport.bo import SingleTaskTransportGP
from gpytorch_transport.kernels import HyperbolicKernel
from gpytorch_transport.transports import SinhArcsinh, StudentT

pytestmark = pytest.mark.botorch_settings


@pytest.mark.filterwarnings("ignore")  # Ax and its dependencies emit many unrelated warnings.
def test_ax_proposes_predicts_and_cross_validates():
    from ax.adapter.cross_validation import cross_validate

    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ax_client.py"))
    fast_options = {"num_restarts": 2, "raw_samples": 16, "options": {"maxiter": 5}}
    client = example["run_study"](trial_count=8, optimizer_kwargs=fast_options)
    adapter = client._generation_strategy.adapter
    model = adapter.generator.surrogate.model
    assert all(isinstance(submodel, SingleTaskTransportGP) for submodel in getattr(model, "models", [model]))
    point = client._experiment.trials[6].arm.parameters
    assert client.predict([point])[0]["cost"][0] == pytest.approx(point["x"] + point["y"], abs=0.3)
    assert len(cross_validate(adapter)) == 7


def run_study(objective, allow_batched_models=True, **config):
    from ax import Client, RangeParameterConfig
    from ax.adapter.registry import Generators
    from ax.generation_strategy.generation_strategy import GenerationStep, GenerationStrategy
    from ax.generators.torch.botorch_modular.surrogate import ModelConfig, SurrogateSpec

    configs = [ModelConfig(botorch_model_class=SingleTaskTransportGP, **config)]
    spec = SurrogateSpec(model_configs=configs, allow_batched_models=allow_batched_models)
    generation_options = {
        "optimizer_kwargs": {"num_restarts": 1, "raw_samples": 4, "options": {"maxiter": 2}}
    }
    options = {
        "generator_kwargs": {"surrogate_spec": spec},
        "generator_gen_kwargs": {"model_gen_options": generation_options},
    }
    steps = [GenerationStep(Generators.SOBOL, 5), GenerationStep(Generators.BOTORCH_MODULAR, -1, **options)]
    client = Client(random_seed=0)
    client.configure_experiment([RangeParameterConfig(name, (0.0, 1.0), "float") for name in "xy"])
    client.configure_optimization(objective)
    client.set_generation_strategy(GenerationStrategy(nodes=steps))
    for _ in range(6):
        for index, point in client.get_next_trials(1).items():
            client.complete_trial(index, {"loss": math.exp(3 * point["x"]), "cost": point["x"] + point["y"]})
    return client


def get_surrogate(client):
    return client._generation_strategy.adapter.generator.surrogate.model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["ScaleMaternKernel", "DefaultRBFKernel"])
def test_ax_kernel_classes_get_the_dimension_and_the_batch_shape(name):
    from ax.generators.torch.botorch_modular import kernels

    kernel = get_surrogate(
        run_study("-loss - 2*cost", covar_module_class=getattr(kernels, name))
    ).covar_module
    assert getattr(kernel, "base_kernel", kernel).lengthscale.shape == (2, 1, 2)


RESUME_SCRIPT = """
import sys
import gpytorch_transport.bo
from ax import Client
client = Client.load_from_json_file(sys.argv[1])
assert list(client.get_next_trials(1)) == [6]
for submodel in client._generation_strategy.adapter.generator.surrogate.model.models:
    assert submodel.likelihood.copula.df.item() == 7
    assert type(submodel.likelihood.warp[0][0]).__name__ == "SinhArcsinh"
    assert type(submodel.covar_module).__name__ == "HyperbolicKernel"
"""


@pytest.mark.filterwarnings("ignore")
def test_weighted_study_with_model_options_resumes_in_a_new_process(tmp_path):
    options = {"warp": [SinhArcsinh()], "copula": StudentT(7.0)}
    client = run_study("-loss - 2*cost", False, model_options=options, covar_module_class=HyperbolicKernel)
    first_skew, second_skew = (
        submodel.likelihood.warp[0][0].skew.item() for submodel in get_surrogate(client).models
    )
    assert len({first_skew, second_skew, options["warp"][0].skew.item()}) == 3
    client.save_to_json_file(str(tmp_path / "study.json"))
    subprocess.run([sys.executable, "-c", RESUME_SCRIPT, tmp_path / "study.json"], check=True)


@pytest.mark.parametrize("cls", [TransportLeaveOneOutPseudoLikelihood, TransportLikelihood])
def test_loss_and_likelihood_classes_round_trip_through_json(cls):
    from ax.storage.json_store.decoder import object_from_json
    from ax.storage.json_store.encoder import object_to_json

    assert object_from_json(object_to_json(cls)) is cls


def test_importing_bo_after_ax_and_saving_registers_the_model_and_the_layers():
    script = """
from ax.storage.json_store.decoder import object_from_json
from ax.storage.json_store.encoder import object_to_json
import gpytorch_transport.saving
from gpytorch_transport.bo import SingleTaskTransportGP
from gpytorch_transport.transports import StudentT
assert object_from_json(object_to_json(SingleTaskTransportGP)) is SingleTaskTransportGP
encoded = object_to_json(StudentT(7.0))
assert encoded["__type"] == "gpytorch_transport.Layer"
assert abs(object_from_json(encoded).df.item() - 7) < 1e-5
"""
    subprocess.run([sys.executable, "-c", script], check=True)
