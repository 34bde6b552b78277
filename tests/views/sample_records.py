"""Records for the views to show."""

from dataclasses import replace

from memguard.records import Budget, Fix, Forecast, Report, Step
from memguard.sizes import GB, MB

BUDGET = Budget(32_200 * MB, 3_300 * MB, 28_900 * MB, "the container")
CODE = "df = pd.read_parquet(path)"
IN_PLACE = Fix(
    "Load it in place", "import memguard\ndf = memguard.read_parquet(path)", 17 * GB, True
)
CHUNKS = Fix(
    "Read it in chunks",
    "pieces = memguard.chunks(path)",
    600 * MB,
    False,
    "you get one piece at a time",
)
LOAD = Step(
    2, CODE, 49 * GB, 16_300 * MB, "from the file's metadata", "47,127,338 rows x 92 columns"
)
TOO_BIG = Forecast(
    49 * GB,
    44 * GB,
    53 * GB,
    16_300 * MB,
    "exceeds",
    (LOAD,),
    (IN_PLACE, CHUNKS),
    BUDGET,
    code=CODE,
)
FITS = replace(TOO_BIG, peak=17 * GB, low=16 * GB, high=18 * GB, verdict="fits", fixes=())
LOOP = Step(3, "while True:\n    more()", None, None, "a loop with no known end")
UNKNOWN = Forecast(0, 0, 0, 0, "unknown", (LOOP,), (), BUDGET)


def report(outcome, forecast):
    return Report(outcome, forecast, 0, 0, 0.0, (), BUDGET)


def ran(forecast):
    timeline = tuple((second, BUDGET.used + second * 400 * MB) for second in range(43))
    return Report("finished", forecast, 16_900 * MB, 16_500 * MB, 42.0, timeline, BUDGET)
