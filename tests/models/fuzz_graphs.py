"""Load and run mutated graphs under resource limits: fuzz_graphs.py DIRECTORY SEED COUNT.

Each graph must be rejected with BadDataError, or run and give the inferred shapes. The script
prints the number of each outcome as JSON. A crash or an exceeded limit ends it with a signal.
"""

import json
import random
import resource
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
from stored_graphs import NETWORK_CLASSES, SHAPE, import_network, update_checksum
from torch.utils._pytree import tree_map_only

import bids_xai
from bids_xai.errors import BadDataError
from bids_xai.models import imported, limits
from bids_xai.models.operators import POINTWISE, RULES, find_operator, infer_call
from bids_xai.models.shape_rules.common import TensorInfo

MAX_EXTRA_MEMORY_BYTES = 2**30
MAX_CPU_SECONDS = 300
COST_LIMIT = limits.Cost(2**30, 8 * 10**9, 8 * 10**8)
"""Scaled down with the process's limits, so that every accepted graph is cheap to run."""
OPERATORS = [*RULES, *sorted(POINTWISE), "rand_like.default", "as_strided.default", "add.out"]
INTEGERS = [-(2**63), -7, -2, -1, 0, 0, 1, 1, 2, 2, 3, 5, 64, 1000, 10**5, 2**31 - 1, 2**31, 10**30]
OTHER_VALUES = [None, True, False, 0.5, -1.0, 1e300, "floor", [], [[]], {}, {"number": "nan"}]
DTYPES = ["bool", "int64", "float64", "float16", "complex64", "qint8"]


def mutate_argument(generator, argument, graph, index):
    if isinstance(argument, list) and argument and generator.random() < 0.9:
        items = list(argument)
        position = generator.randrange(len(items))
        mutated = mutate_argument(generator, items[position], graph, index)
        items[position : position + 1] = generator.choice([[mutated]] * 4 + [[], [mutated] * 2])
        return items
    if generator.random() < 0.15:
        return generator.choice([*OTHER_VALUES, {"dtype": f"torch.{generator.choice(DTYPES)}"}])
    if isinstance(argument, bool):
        return not argument
    if isinstance(argument, dict) or argument is None:
        stored = [
            item
            for call in graph["calls"]
            for item in call["arguments"].values()
            if isinstance(item, dict) and "value" not in item
        ]
        values = [{"value": key} for key in ("image", "covariates", *range(index + 2))]
        return generator.choice(generator.choice([stored or values, values]))
    return generator.choice(INTEGERS)


def mutate_graph(generator, graph):
    """Change one call. Most graphs then end there, so that a new shape need not fit later calls."""
    calls = graph["calls"]
    index = generator.randrange(len(calls))
    call = calls[index]
    arguments = call["arguments"]
    for _ in range(generator.choice([1, 1, 2])):
        choice = generator.random()
        if choice < 0.75 and arguments:
            name = generator.choice(list(arguments))
            arguments[name] = mutate_argument(generator, arguments[name], graph, index)
        elif choice < 0.87:
            call["operator"] = generator.choice(OPERATORS)
        elif choice < 0.91:
            call["result"] = generator.choice([None, -1, 0, 1, 2, 3])
        elif choice < 0.95 and arguments:
            del arguments[generator.choice(list(arguments))]
        else:
            name = generator.choice(["axes", "flipped"])
            graph[name] = mutate_argument(generator, graph[name] or [0], graph, index)
    if generator.random() < 0.8:
        total = {"self": {"value": index}, "dtype": {"dtype": "torch.float32"}}
        calls[index + 1 :] = [{"operator": "sum.default", "arguments": total}]
        graph["last_feature_map"] = None


def find_checked_operator(name):
    """Return the operator, wrapped to compare its results with the inferred ones."""

    def run_operator(**arguments):
        results = find_operator(name)(**arguments)
        infos = tree_map_only(
            torch.Tensor, lambda x: TensorInfo(tuple(x.shape), x.dtype, x), arguments
        )
        inferred = infer_call(name, infos).results
        pairs = (
            zip(inferred, results, strict=False)
            if isinstance(inferred, list)
            else [(inferred, results)]
        )
        for info, result in pairs:
            assert (info.shape, info.dtype) == (result.shape, result.dtype), (name, infos)
        return results

    return run_operator


def limit_resources():
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + MAX_EXTRA_MEMORY_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def run_mutants(directory, seed, count):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    paths = [
        import_network(cls(), directory / cls.__name__) / "graph.json" for cls in NETWORK_CLASSES
    ]
    originals = {path: path.read_text() for path in paths}
    images = torch.rand(1, 1, *SHAPE)
    limit_resources()
    limits.MAX_COST = COST_LIMIT
    imported.find_operator = find_checked_operator
    warnings.simplefilter("ignore")
    generator = random.Random(seed)
    outcomes = Counter()
    for _ in range(count):
        path = generator.choice(paths)
        graph = json.loads(originals[path])
        mutate_graph(generator, graph)
        path.write_text(json.dumps(graph))  # After a failure, the file holds the counterexample.
        update_checksum(path)
        try:
            model = bids_xai.load_model(path.parent)
        except BadDataError as error:
            assert str(path) in str(error)
            outcomes["rejected"] += 1
        else:
            assert model(images).shape == (1, 2)
            outcomes["ran"] += 1
    return outcomes


if __name__ == "__main__":
    print(json.dumps(run_mutants(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))))
