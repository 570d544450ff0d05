"""An interrupted fit resumes from its checkpoint, and gives the result of an uninterrupted fit."""

import shutil

import numpy as np
import pytest
import torch
from gpytorch import kernels
from support.helpers import (
    DeepModel,
    Model,
    NeighborModel,
    assert_close,
    make_positive_data,
    make_warped_t_likelihood,
)

from gpytorch_transport import TransportRegressor, fit, save


def record_forward_calls(model, on_call=lambda calls: None):
    """Return a list to which each call of `model.forward` appends its row count."""
    calls = []
    forward = model.forward

    def record_call(x):
        calls.append(x.shape[-2])
        on_call(calls)
        return forward(x)

    model.forward = record_call
    return calls


def test_checkpoint_of_a_killed_fit_resumes_to_the_same_result(tmp_path, set_training_policy):
    set_training_policy(checkpoint_interval_factor=0)
    x, y = make_positive_data(2500)
    complete, resumed = (
        NeighborModel(x, y, make_warped_t_likelihood(), kernels.MaternKernel(ard_num_dims=2), neighbors=4)
        for _ in range(2)
    )

    def copy_checkpoint_at_last_stage(calls):
        if calls[-1] == 2500 and 625 in calls[-3:]:
            shutil.copy(tmp_path / "complete.pt", tmp_path / "killed.pt")

    complete_calls = record_forward_calls(complete, copy_checkpoint_at_last_stage)
    resumed_calls = record_forward_calls(resumed)
    fit(complete, checkpoint=tmp_path / "complete.pt", progress=False)
    fit(resumed, checkpoint=tmp_path / "killed.pt", progress=False)
    assert_close(resumed.state_dict(), complete.state_dict(), 0)
    assert resumed_calls.count(625) < complete_calls.count(625) / 2
    assert {path.name for path in tmp_path.iterdir()} == {"complete.pt", "killed.pt"}


def test_resumed_fit_restores_the_initial_network_weights(tmp_path):
    x, y = make_positive_data()
    complete, interrupted, resumed = (DeepModel(x, y, make_warped_t_likelihood()) for _ in range(3))
    interrupted.load_state_dict(complete.state_dict())
    options = {"starts": 2, "max_steps": 30}

    def raise_interrupt(calls):
        if len(calls) == 40:
            raise KeyboardInterrupt

    record_forward_calls(interrupted, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(interrupted, checkpoint=tmp_path / "fit.pt", **options)
    evaluation_count = fit(resumed, checkpoint=tmp_path / "fit.pt", **options).evaluations
    assert evaluation_count < fit(complete, **options).evaluations - 20
    assert_close(resumed.state_dict(), complete.state_dict(), 0)


def test_checkpoint_is_ignored_after_data_or_code_changes(tmp_path):
    x, y = make_positive_data()
    fit(
        Model(x, y, make_warped_t_likelihood(), kernels.MaternKernel(0.5)),
        starts=2,
        checkpoint=tmp_path / "fit.pt",
    )
    for targets, nu in [(y, 2.5), (y.flip(0), 2.5)]:
        actual, expected = (
            fit(
                Model(x, targets, make_warped_t_likelihood(), kernels.MaternKernel(nu)),
                starts=2,
                checkpoint=path,
            )
            for path in (tmp_path / "fit.pt", None)
        )
        assert actual.objective == expected.objective


def test_checkpoint_does_not_override_initial_hyperparameters(tmp_path):
    x = torch.rand(40, 1) * 9
    y = torch.exp(torch.sin(17 * x[:, 0]))
    objectives = []
    for period, path in [(5.0, tmp_path / "fit.pt"), (0.37, tmp_path / "fit.pt"), (0.37, None)]:
        model = Model(
            x, y, make_warped_t_likelihood(), kernels.PeriodicKernel().initialize(period_length=period)
        )
        objectives.append(fit(model, starts=1, checkpoint=path).objective)
    assert objectives[0] < objectives[1] == objectives[2]


def test_checkpoint_keeps_its_file_permissions(tmp_path):
    path = tmp_path / "fit.pt"
    model = Model(*make_positive_data(5), make_warped_t_likelihood())
    fit(model, starts=1, checkpoint=path)
    path.chmod(0o600)
    fit(model, starts=1, checkpoint=path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_unrelated_file_or_missing_directory_raises_without_writing(tmp_path):
    path = tmp_path / "weights.pt"
    model = Model(*make_positive_data(), make_warped_t_likelihood())
    torch.save(model.state_dict(), path)
    original_bytes = path.read_bytes()
    with pytest.raises(ValueError, match="is not a checkpoint"):
        fit(model, checkpoint=path)
    assert path.read_bytes() == original_bytes
    with pytest.raises(FileNotFoundError, match="missing"):
        fit(model, checkpoint=tmp_path / "missing" / "fit.pt")


def test_regressor_resumes_without_a_random_state(tmp_path):
    X, y = (tensor.numpy() for tensor in make_positive_data(d=1))
    first, second = (
        TransportRegressor(averaging=False, checkpoint=tmp_path / "fit.pt").fit(X, y) for _ in range(2)
    )
    assert second.report_.evaluations < first.report_.evaluations / 4
    np.testing.assert_array_equal(first.predict(X), second.predict(X))


@pytest.mark.parametrize("byte_count", [0, 3, 100, 400, -10])
def test_truncated_checkpoint_restarts_the_fit_with_a_warning(byte_count, tmp_path):
    path = tmp_path / "fit.pt"
    data = make_positive_data(8)
    expected = fit(Model(*data, make_warped_t_likelihood()), starts=1, max_steps=2, checkpoint=path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.warns(UserWarning, match="truncated or damaged, so the fit restarts"):
        report = fit(Model(*data, make_warped_t_likelihood()), starts=1, max_steps=2, checkpoint=path)
    assert (report.objective, report.evaluations) == (expected.objective, expected.evaluations)
    assert report.fallbacks == ("Restarted, as the checkpoint was damaged",)
    resumed_report = fit(Model(*data, make_warped_t_likelihood()), starts=1, max_steps=2, checkpoint=path)
    assert resumed_report.evaluations < report.evaluations


def test_truncated_saved_model_is_not_overwritten_as_a_checkpoint(tmp_path):
    path = tmp_path / "model.pt"
    model = Model(*make_positive_data(8), make_warped_t_likelihood())
    save(model, path)
    content = path.read_bytes()[:500]
    path.write_bytes(content)
    with pytest.raises(ValueError, match="not a checkpoint"):
        fit(model, checkpoint=path)
    assert path.read_bytes() == content
