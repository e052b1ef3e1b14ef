import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from meshloop import sharding

MESH = jax.sharding.Mesh(np.array(jax.devices()), ["data"])


@pytest.mark.parametrize("seed", range(4))
def test_dispatch_picks_the_logical_rows_and_no_nan_in_the_padding_escapes(seed):
    generator = np.random.default_rng(seed)
    logical = generator.permutation(8)[: seed + 1]
    rows = np.full((8, 3), np.nan, np.float32)
    rows[logical] = generator.normal(size=(len(logical), 3))
    inner = {"x": {"y": rows}, sharding.DISPATCH_KEY: np.eye(8, dtype=bool)[:, logical]}
    with jax.set_mesh(MESH):
        found = jax.jit(sharding.dispatch_input_batch)({"inner": inner, "other": np.arange(8)})
    assert found["inner"].keys() == {"x"}
    np.testing.assert_array_equal(found["inner"]["x"]["y"], rows[logical])
    assert found["other"].sharding.spec == P("data")
    assert type(sharding.replicate_to_local_data(found)["other"]) is np.ndarray


def test_a_prefix_of_specs_is_completed_and_a_difference_is_located():
    tree = jax.tree.structure({"a": {"b": 1, "c": [2, 3]}, "d": 4})
    found = sharding.complete_partition_spec_tree(tree, {"a": {"b": None, "c": P("x")}, "d": P()})
    assert found == {"a": {"b": None, "c": [P("x"), P("x")]}, "d": P()}
    with pytest.raises(ValueError, match=r"At \['a'\].*'e'.*'c'"):
        sharding.complete_partition_spec_tree(tree, {"a": {"b": None, "e": P()}, "d": P()})
