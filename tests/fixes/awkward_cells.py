"""Seeded tables with late surprises in them, and cells that load and work on them."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

# A smaller table is forecast whole, and gets no fixes.
ROWS = 60_000
HEADER = "key,id,n,price,code,day,flag,note"
# Each puts a value in a column of a few rows.
SURPRISES = [
    ("id", 2**63 + 7),
    ("id", ""),
    ("id", -(2**62) - 1),
    ("n", ""),
    ("n", "2.5"),
    ("n", 2**62 + 1),
    ("n", "1,500"),
    ("key", ""),
    ("price", "inf"),
    ("price", ""),
    ("code", "n.a."),
    ("code", 2**63 + 9),
    ("day", ""),
    ("day", "03/04/2023"),
    ("day", "2023-02-30"),
    ("flag", ""),
    ("note", '"two\nlines"'),
    ("note", "one,more"),
]
STEPS = [
    "df = df[df.n > 2]",
    "df = df[df.key == 'k3']",
    "df = df[df.price > 10**6]",
    "df = df.dropna(subset=['n'])",
    "df = df.query('n < 4')",
    "limit = 3\ndf = df[df.n > limit]",
    "df['n'] = df.n * 3 + 1",
    "df['n'] = df.id % 1000",
    "df['n'] = df.id // df.n",
    "df['n'] = df.n.astype('int64')",
    "df['n'] = df.n.fillna(0).clip(0, 5)",
    "df['id'] = df.id.where(df.price > 0.02)",
    "df['id'] = df[df.price > 0.02].id",
    "df['id'] = pd.to_numeric(df.code, errors='coerce')",
    "df['n'] = pd.to_numeric(df.code)",
    "df['n'] = pd.to_datetime(df.day).dt.month",
    "df['n'] = pd.to_datetime(df.day, format='%Y-%m-%d').dt.year * df.id",
    "df['day'] = pd.to_datetime(df.day)",
    "df['n'] = df.note.str.len()",
    "df['n'] = df.key.map({'k0': 1, 'k1': 2, 'k2': 3, 'k3': 4, 'k4': 5})",
    "df['n'] = np.where(df.price > 5, df.n, 0)",
    "df.loc[df.price > 9.9, 'n'] = 0",
    "df = df.merge(lookup, on='key', how='left').assign(n=lambda d: d.size_of * 2)",
    "df = df.merge(wide, on='key', how='left')\ndf['id'] = df.big + 1",
    "df = df.drop(columns=['note', 'flag'])",
]
RESULTS = [
    "df.{a}.sum()",
    "df.{a}.mean()",
    "df.{a}.min(), df.{b}.max()",
    "df.{a}.nunique()",
    "df.{a}.unique()",
    "df.{a}.value_counts()",
    "df.{a}.median()",
    "df[['{a}', '{b}']].sum()",
    "df[['{a}', '{b}']].max()",
    "df[['{a}', '{b}']].mean()",
    "df[['key', '{a}']].drop_duplicates()",
    "df[df.price > 9][['{a}', 'day']]",
    "df.groupby('key').{a}.sum()",
    "df.groupby('key', dropna=False)[['{a}', '{b}']].max()",
    "df.groupby('key').agg(x=('{a}', 'first'), y=('{b}', 'mean'), z=('{a}', 'min'))",
    "df.groupby('{a}', sort=False).size()",
    "df.groupby(['key', '{a}']).{b}.last()",
    "len(df), df.tail(3)",
]
WRITES = [
    "df.to_csv('out.csv', index=False)",
    "df[['id', 'n']].to_csv('out.csv')",
    "df[['id', 'n', 'price']].to_parquet('out.parquet', index=False)",
]
SETUP = """
df, out, limit = 'old df', 'old out', {limit}
lookup = pd.DataFrame({{'key': ['k0', 'k1', 'k2', 'k3', 'k4'], 'size_of': range(5)}})
wide = lookup[['key']].assign(big=2**62 + 1)
"""


@dataclass
class Case:
    setup: str
    cell: str
    kind: str
    plain: list[dict]
    awkward: list[dict]

    def write(self, rows):
        """Write the files that the cell reads, in the current folder."""
        lines = [",".join(map(str, row.values())) + "\n" for row in rows]
        parts = [lines[: ROWS // 2], lines[ROWS // 2 :]] if self.kind == "many" else [lines]
        for number, part in enumerate(parts):
            Path(f"{number}.csv").write_text(f"{HEADER}\n{''.join(part)}")
        if self.kind == "parquet":
            table = pd.read_csv("0.csv", on_bad_lines="skip", low_memory=False)
            table.to_parquet("0.parquet", row_group_size=14_000)


def case_of(rng):
    start = rng.choice([0, 2**53, 2**62])
    plain = [
        {
            "key": f"k{rng.randrange(5)}",
            "id": start + row,
            "n": rng.randrange(1, 7),
            "price": rng.randrange(1000) / 100,
            "code": start + rng.randrange(50),
            "day": f"2023-{row * 12 // ROWS + 1:02}-{rng.randrange(1, 29):02}",
            "flag": rng.random() < 0.5,
            "note": "x" * rng.randrange(1, 9),
        }
        for row in range(ROWS)
    ]
    awkward = [dict(row) for row in plain]
    for column, value in rng.sample(SURPRISES, rng.randrange(4)):
        # Chunks are cut at round numbers. A run of rows can fill a chunk by itself.
        first = rng.choice([rng.randrange(1, ROWS), rng.randrange(1, 8) * 8000, ROWS - 1])
        for row in awkward[first : first + rng.choice([1, 1, 1, 16_000])]:
            row[column] = value
    kind = rng.choice(["csv", "csv", "many", "parquet"])
    load = {
        "csv": f"pd.read_csv('0.csv'{rng.choice(['', '', ', dtype=TEXT'])})",
        "many": rng.choice(
            [
                "pd.concat([pd.read_csv(f) for f in ['0.csv', '1.csv']], ignore_index=True)",
                "memguard.read_many(['0.csv', '1.csv'], pd.read_csv, ignore_index=True)",
            ]
        ),
        "parquet": "pd.read_parquet('0.parquet')",
    }[kind].replace("TEXT", "{'code': 'str'}")
    a, b = rng.sample(["id", "n", "price"], 2)
    ending = [f"out = {rng.choice(RESULTS).format(a=a, b=b)}"]
    if rng.random() < 0.25:
        ending.insert(rng.randrange(2), rng.choice(WRITES))
    lines = [f"df = {load}", *rng.sample(STEPS, rng.randrange(3)), *ending, "del df"]
    setup = "import memguard" + SETUP.format(limit=rng.choice([3, 4]))
    return Case(setup, "\n".join(lines), kind, plain, awkward)
