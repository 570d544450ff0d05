"""The scikit-learn estimator.

``estimator.py`` is the scikit-learn interface. It validates the data (``validation.py``) and calls
``run_fit_pipeline`` in ``pipeline.py``, which lists every step from the targets to the fitted model.
"""

from .estimator import TransportRegressor

__all__ = ["TransportRegressor"]
