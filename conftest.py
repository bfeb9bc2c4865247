"""Shared by the tests and the notebooks: a cache of their own, and nbval's tolerance."""

import os
import re
import shutil
import tempfile

import pytest

NUMBER = r"[-+]?\d+\.\d+"
# A number, with its interval and its spread over seeds if it has them.
SCORE = re.compile(
    rf"(?P<value>{NUMBER})"
    rf"(?: \[(?P<low>{NUMBER}), (?P<high>{NUMBER})\])?"
    rf"(?: ±(?P<spread>{NUMBER}))?"
)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        directory = os.environ["EGOKIT_CACHE"] = tempfile.mkdtemp(prefix="egokit-tests-")
        config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))
    os.environ.pop("EGOKIT_DATA", None)
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"  # A far larger value overflows in the HTTP client.
    os.environ["OMP_NUM_THREADS"] = "1"  # The workers already fill the cores.


def get_last_digit_value(number):
    return 10.0 ** -len(number.partition(".")[2])


def is_within_rounding(saved, actual):
    for one, other in zip(saved.groups(), actual.groups(), strict=True):
        if (one is None) != (other is None):
            return False
        if one and abs(float(one) - float(other)) > 1.01 * get_last_digit_value(one):
            return False
    return True


def is_within_training_noise(saved, actual):
    """Training rounds differently on each CPU, which moves a score as a new seed might.

    So a score may move within its saved interval, by twice its spread over seeds, or by a quarter
    of itself, and always by one point but never by over ten. A fall to chance is more than that,
    wherever the saved score was clear of chance.
    """
    value, point = float(saved["value"]), 10 * get_last_digit_value(saved["value"])
    allowed = [point, abs(value) / 4, 2 * float(saved["spread"] or 0)]
    if saved["low"]:
        allowed.append((float(saved["high"]) - float(saved["low"])) / 2)
    return abs(float(actual["value"]) - value) <= min(max(allowed), 10 * point)


class Output(str):
    """A saved output, which equals one with the same words and nearly the same numbers."""

    trained = False
    __hash__ = str.__hash__

    def __eq__(self, other):
        saved, actual = (re.sub(r"-{3,}|\s+", "", SCORE.sub("#", text)) for text in (self, other))
        is_close = is_within_training_noise if self.trained else is_within_rounding
        return saved == actual and all(map(is_close, SCORE.finditer(self), SCORE.finditer(other)))

    def __ne__(self, other):
        return not self == other


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if hasattr(item, "cell"):
            # Each table's numbers are compared in its plain-text form.
            item.parent.skip_compare += ("text/html", "stderr")
            item.sanitize = _make_sanitizer("trained" in item.cell.metadata.get("tags", ()))


def _make_sanitizer(trained):
    def sanitize(value):
        if not isinstance(value, str):
            return value
        output = Output(re.sub(r"<Figure size .*?>", "<Figure>", value))
        output.trained = trained
        return output

    return sanitize
