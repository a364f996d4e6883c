import networkx as nx
import numpy as np
import pytest

from kq.graph.flow import Flow


@pytest.mark.parametrize("seed", range(20))
def test_the_sweeps_agree_with_networkx(seed):
    rng = np.random.default_rng(seed)
    steps = [(str(n), [str(max(0, n - x)) for x in rng.geometric(0.6, rng.integers(1, 3))]) for n in range(1, 30)]
    flow, graph = Flow("0", steps), nx.DiGraph((source, name) for name, read in steps for source in read)
    assert flow.distances("0") == nx.single_source_shortest_path_length(graph, "0")
    assert flow.before("29") == nx.ancestors(graph, "29")
    unavoidable = {x for x in map(str, range(1, 29)) if not nx.has_path(nx.restricted_view(graph, [x], []), "0", "29")}
    assert set(flow.cuts("0", "29")) == unavoidable | {"29"}
