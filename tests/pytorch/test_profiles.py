"""Which axes a module's profile means by its own names."""

from trt_bisect.pytorch.profiles import by_input


def test_height_and_width_are_not_the_last_axes_of_boxes():
    shapes = {"boxes": (2, 5, 4), "image": (2, 3, 8, 8), "mask": (2, 8, 8)}
    found = by_input({"height": (4, 8, 16), "width": (4, 8, 32)}, [shapes])
    assert {name: x[2] for name, x in found.profiles[0].items()} == {
        "image": (2, 3, 16, 32),
        "mask": (2, 16, 32),
    }
    assert "not boxes[1]" in found.notes[0]


def test_a_first_axis_of_another_size_is_no_batch():
    found = by_input({"batch": (1, 2, 8)}, [{"x": (2, 8), "weights": (8,), "lengths": (2,)}])
    assert found.names == {("x", 0): "batch", ("lengths", 0): "batch"}


def test_naming_the_batch_of_a_state_leaves_it_to_the_other_inputs_too():
    profile = {"batch": (1, 2, 4), "h": (None, "batch", None)}
    found = by_input(profile, [{"x": (2, 8), "h": (2, 2, 8)}])
    assert found.names == {("x", 0): "batch", ("h", 1): "batch"} and not found.notes


def test_an_axis_keeps_the_name_that_the_user_gave_it():
    profile = {"batch": (1, 2, 4), "time": (1, 2, 50), "x": ("time", None)}
    found = by_input(profile, [{"x": (2, 8), "y": (2, 8)}])
    assert found.names == {("x", 0): "time", ("y", 0): "batch"}
