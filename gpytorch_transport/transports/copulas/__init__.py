"""Copulas, which make the values of one series dependent through a shared random scale or frailty."""
