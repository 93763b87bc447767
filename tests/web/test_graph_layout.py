import itertools

from hypothesis import given
from hypothesis import strategies as st

from covey.web import graph_layout


@given(st.lists(st.sets(st.integers(0, 11), max_size=4), max_size=12))
def test_boxes_follow_dependencies_and_do_not_overlap(dependencies):
    edges = {str(n): {str(m) for m in indexes if m < n} for n, indexes in enumerate(dependencies)}
    graph = graph_layout.compute_layout({name: name for name in edges}, edges)
    boxes = {box.item: box for box in graph.boxes}
    assert len(boxes) == len(edges)
    for box in boxes.values():
        assert 0 <= box.x <= graph.width - graph_layout.BOX_WIDTH
        assert 0 <= box.y <= graph.height - graph_layout.BOX_HEIGHT
        assert all(boxes[name].x + graph_layout.BOX_WIDTH < box.x for name in edges[box.item])
    for first, second in itertools.combinations(boxes.values(), 2):
        assert first.x != second.x or abs(first.y - second.y) > graph_layout.BOX_HEIGHT
