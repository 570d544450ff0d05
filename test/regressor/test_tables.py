"""The features do not depend on the DataFrame library, time resolution, time zone or column order."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy
import torch

from gpytorch_transport import TransportRegressor, load, metrics, save
from gpytorch_transport.regressor import validation

SECONDS = 1_600_000_000 // 86400 * 86400 + 86400 * np.arange(7)
TIMES = SECONDS.astype("M8[s]")
COVARIATE = np.array([0.3, 0.9, 0.1, 0.5, 0.7, 0.2, 0.6])
TARGETS = 3 + np.sin(np.arange(7.0)) + COVARIATE
LARGE_INTEGERS = 1_700_000_000 * 10**9 + np.arange(7)


def make_pandas_table(column):
    return pd.DataFrame({"time": column, "covariate": COVARIATE})


def make_polars_table(column):
    return pl.DataFrame({"time": column, "covariate": COVARIATE})


def make_arrow_table(column):
    return pa.table({"time": column, "covariate": COVARIATE})


def fit_regressor(X, y=TARGETS):
    return TransportRegressor(averaging=False, random_state=0).fit(X, y)


def read_first_column(X):
    """Return the offset of the first column, and the column minus that offset."""
    data = validation.read_training_data(TransportRegressor(), X, TARGETS)
    return data.input_offset[0], data.inputs[:, 0]


POLARS_TIMES = pl.Series(TIMES.astype("M8[us]"))
TABLES = {
    **{f"pandas_{unit}": make_pandas_table(TIMES.astype(f"M8[{unit}]")) for unit in ("s", "ms", "us", "ns")},
    **{f"polars_{unit}": make_polars_table(TIMES.astype(f"M8[{unit}]")) for unit in ("D", "ms", "us", "ns")},
    **{
        f"arrow_{unit}": make_arrow_table(TIMES.astype(f"M8[{unit}]"))
        for unit in ("D", "s", "ms", "us", "ns")
    },
    "pandas_zone": make_pandas_table(pd.DatetimeIndex(TIMES, tz="UTC").tz_convert("Asia/Kolkata")),
    "polars_zone": make_polars_table(
        POLARS_TIMES.dt.replace_time_zone("UTC").dt.convert_time_zone("America/Lima")
    ),
    "arrow_zone": make_arrow_table(pa.array(SECONDS, pa.timestamp("s", "Asia/Tokyo"))),
    "pandas_arrow_dtype": make_arrow_table(pa.array(SECONDS, pa.timestamp("s", "Asia/Tokyo"))).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "pandas_arrow_date": make_arrow_table(TIMES.astype("M8[D]")).to_pandas(types_mapper=pd.ArrowDtype),
    "arrow_date64": make_arrow_table(pa.array(SECONDS * 1000, pa.date64())),
    "arrow_dictionary": make_arrow_table(pa.array(TIMES).dictionary_encode()),
    "arrow_record_batch": make_arrow_table(TIMES.astype("M8[ms]")).to_batches()[0],
    "polars_lazy": make_polars_table(POLARS_TIMES).lazy(),
    "pandas_duration": make_pandas_table(SECONDS.astype("m8[s]")),
    "polars_duration": make_polars_table(SECONDS.astype("m8[s]").astype("m8[ms]")),
    "arrow_duration": make_arrow_table(SECONDS.astype("m8[s]").astype("m8[ns]")),
    "pandas_nullable": make_pandas_table(pd.array(SECONDS, dtype="Int64")),
    "pandas_sparse": make_pandas_table(pd.arrays.SparseArray(SECONDS)),
    "polars_decimal": make_polars_table([decimal.Decimal(int(value)) for value in SECONDS]),
    "polars_text": make_polars_table(SECONDS.astype(str)),
    "pandas_reordered": make_pandas_table(TIMES)[["covariate", "time"]],
    "polars_reordered": make_polars_table(POLARS_TIMES).select("covariate", "time"),
    "arrow_reordered": make_arrow_table(TIMES).select(["covariate", "time"]),
}


@pytest.fixture(scope="module")
def regressor():
    return fit_regressor(make_polars_table(POLARS_TIMES))


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_prediction_does_not_depend_on_the_table_type(regressor, table):
    expected = regressor.predict(make_pandas_table(SECONDS.astype(float)))
    assert np.ptp(expected) > 0.1
    np.testing.assert_array_equal(regressor.predict(table), expected)


@pytest.mark.parametrize(
    "convert", [pd.Series, pl.Series, pa.array, lambda y: pa.chunked_array([y]), torch.tensor]
)
def test_targets_are_read_from_any_library(convert):
    data = validation.read_training_data(TransportRegressor(), TIMES[:, None], convert(TARGETS))
    np.testing.assert_array_equal(data.targets, TARGETS)


def test_times_of_day_become_seconds_since_midnight():
    times = [datetime.time(hour, 0, 1, 500_000) for hour in range(7)]
    for make_table in (make_pandas_table, make_polars_table, make_arrow_table):
        offset, column = read_first_column(make_table(times))
        np.testing.assert_array_equal(offset + column, 3600 * np.arange(7) + 1.5)


@pytest.mark.parametrize(
    "X",
    [
        LARGE_INTEGERS[:, None],
        -LARGE_INTEGERS[::-1, None],
        LARGE_INTEGERS.astype(np.uint64)[:, None] + np.uint64(2**63),
        (2**52 + np.arange(7))[:, None],
        [[int(value), 0.5] for value in LARGE_INTEGERS],
        [[str(value)] for value in LARGE_INTEGERS],
        make_pandas_table(LARGE_INTEGERS),
        make_polars_table(LARGE_INTEGERS),
        make_polars_table(pl.Series(LARGE_INTEGERS).cast(pl.Int128)),
        make_arrow_table(LARGE_INTEGERS),
    ],
)
def test_large_integers_keep_their_differences(X):
    np.testing.assert_array_equal(np.diff(read_first_column(X)[1]), np.ones(6))


@pytest.mark.parametrize("make_table", [make_pandas_table, make_polars_table, make_arrow_table])
def test_nanoseconds_keep_their_differences(make_table):
    np.testing.assert_allclose(
        np.diff(read_first_column(make_table(LARGE_INTEGERS.astype("M8[ns]")))[1]), 1e-9
    )


def test_predictions_do_not_depend_on_a_large_integer_offset_after_saving(tmp_path):
    regressor = fit_regressor(LARGE_INTEGERS[:, None])
    save(regressor, tmp_path / "regressor.pt")
    expected = fit_regressor(np.arange(7)[:, None]).predict(np.arange(1, 8)[:, None])
    np.testing.assert_allclose(
        load(tmp_path / "regressor.pt").predict(LARGE_INTEGERS[:, None] + 1), expected, rtol=1e-6
    )
    assert len(np.unique(regressor.features_(LARGE_INTEGERS[:, None]))) == 7


def test_targets_raise_if_float64_rounds_away_their_differences():
    with pytest.raises(ValueError, match=r"y holds integers or times.*Subtract an offset"):
        fit_regressor(COVARIATE[:, None], LARGE_INTEGERS)


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: torch.tensor(X, requires_grad=True),
        lambda X: torch.tensor(X).to_sparse(),
        scipy.sparse.csr_matrix,
        scipy.sparse.coo_array,
        np.asfortranarray,
    ],
)
def test_tensors_and_sparse_matrices_are_read(convert):
    X = np.column_stack([COVARIATE, COVARIATE > 0.4])
    data = validation.read_training_data(TransportRegressor(), convert(X), TARGETS)
    np.testing.assert_array_equal(data.inputs, X)


@pytest.mark.parametrize(
    ("fitted_labels", "labels"),
    [([0, 1], [1, 7]), ([0, 1], ["a", "b"]), (["a", "b"], [0, 1]), (["a", "b"], ["a", "c"])],
)
def test_unseen_column_labels_raise(fitted_labels, labels):
    estimator = TransportRegressor()
    X = np.column_stack([COVARIATE, TARGETS])
    data = validation.read_training_data(estimator, pd.DataFrame(X, columns=fitted_labels), TARGETS)
    with pytest.raises(ValueError, match=f"(?s)unseen at fit time.*- {labels[1]}"):
        validation.read_prediction_inputs(estimator, pd.DataFrame(X, columns=labels), data.column_labels)


@pytest.mark.parametrize("make_table", [make_pandas_table, make_polars_table, make_arrow_table])
@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1, 2, None, 4, 5, 6, 7], "column 'time' must be finite.*row 2"),
        ([*TIMES.tolist()[:6], None], "column 'time' must be finite.*row 6"),
        (list("12x4567"), "column 'time' must hold numbers.*row 2 is 'x'"),
    ],
)
def test_errors_name_the_column_and_the_row(make_table, column, message):
    with pytest.raises(ValueError, match=message):
        fit_regressor(make_table(column))


def test_metrics_reject_masked_values(regressor):
    prediction = regressor.predict_distribution(make_pandas_table(TIMES))
    assert metrics.log_score(prediction, pl.Series(TARGETS)) == metrics.log_score(prediction, TARGETS)
    with pytest.raises(ValueError, match="must be finite, but row 1"):
        metrics.log_score(prediction, np.ma.masked_array(TARGETS, COVARIATE > 0.8))


@pytest.mark.parametrize("ticks_per_second", [1 / 86400, 1, 1e6], ids=["days", "seconds", "microseconds"])
def test_regressor_saved_with_ticks_predicts_from_times(ticks_per_second, tmp_path, monkeypatch):
    table = make_polars_table(SECONDS * ticks_per_second)
    regressor = fit_regressor(table)
    with monkeypatch.context() as patch:
        patch.setattr("gpytorch_transport.saving.files.VERSION", 2)
        save(regressor, tmp_path / "model.pt")
    loaded = load(tmp_path / "model.pt")
    np.testing.assert_allclose(loaded.predict(make_polars_table(POLARS_TIMES)), regressor.predict(table))
    with pytest.raises(ValueError, match="time unit of column 'time'"):
        loaded.predict(make_polars_table(POLARS_TIMES - POLARS_TIMES[0]))


def test_features_match_columns_by_label_and_score_takes_a_tensor_with_gradients():
    table = make_pandas_table(TIMES)
    regressor = fit_regressor(table)
    np.testing.assert_array_equal(
        regressor.features_(table[["covariate", "time"]]), regressor.features_(table)
    )
    with pytest.raises(ValueError, match="must have 2 columns"):
        regressor.features_(COVARIATE[:, None])
    tensor_score = regressor.score(table, torch.tensor(TARGETS, requires_grad=True))
    assert tensor_score == regressor.score(table, TARGETS)


def test_large_decimals_keep_their_differences_and_structs_raise():
    decimals = [decimal.Decimal(f"{value}.25") for value in LARGE_INTEGERS]
    np.testing.assert_array_equal(np.diff(read_first_column(make_polars_table(decimals))[1]), np.ones(6))
    with pytest.raises(TypeError, match="several fields"):
        read_first_column(make_polars_table([{"a": 1.0, "b": 2.0}] * 7))
