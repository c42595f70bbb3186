"""Rank a run among other results with EDAS. The figures are made up for the example."""

from cabkgc_hf import edas

# The same table could be a CSV file or a DataFrame. None marks a result that was not reported.
baselines = [
    ["method", "dataset", "MRR", "Hits@1", "Hits@10", "MR"],
    ["translation", "CoDEx-S", 0.35, 0.22, 0.63, 58],
    ["translation", "WN18RR", 0.24, 0.04, 0.53, 2300],
    ["bilinear", "CoDEx-S", 0.46, 0.37, 0.65, 74],
    ["bilinear", "WN18RR", 0.44, 0.41, 0.51, 5200],
    ["text", "CoDEx-S", 0.41, 0.30, 0.61, None],
    ["text", "WN18RR", 0.58, 0.49, 0.74, 140],
]

# What `cabkgc evaluate --json` prints, abridged. The path of a saved report works too.
report = {
    "tail": {"mrr": 0.64, "mr": 9.0, "hits@1": 0.52, "hits@10": 0.86, "count": 1828},
    "head": {"mrr": 0.30, "mr": 71.0, "hits@1": 0.22, "hits@10": 0.46, "count": 1828},
    "both": {"mrr": 0.47, "mr": 40.0, "hits@1": 0.37, "hits@10": 0.66, "count": 3656},
    "protocol": {"model": "my run", "data": "codex-s", "split": "test", "filtered": True},
}


def print_ranking(title, ranking):
    print(title)
    for row in ranking:
        print(f"  {row['rank']}  {row['method']:<12} {row['score']:.4f}")


print_ranking("On both data sets:", edas(baselines))
# Add plot="ranking.png" to draw it.
print_ranking(
    "With the run, on CoDEx-S alone, and MRR counted twice:",
    edas(baselines, report, datasets="codex-s", weights={"mrr": 2}),
)
