"""Reading back what a picture shows."""

import io
from xml.etree import ElementTree

import numpy as np


def artists(ax, gid):
    return ax.findobj(lambda artist: artist.get_gid() == gid)


def marks(ax, gid):
    """The positions of scattered markers."""
    return np.concatenate([np.empty((0, 2)), *(each.get_offsets() for each in artists(ax, gid))])


def vertices(ax, gid):
    """The points along contour lines."""
    paths = (path for each in artists(ax, gid) for path in each.get_paths())
    return np.concatenate([line for path in paths for line in path.to_polygons(closed_only=False)])


def covers(ax, gid, points):
    """Whether filled contours, which may have holes, cover each point."""
    from matplotlib.path import Path

    paths = (path for each in artists(ax, gid) for path in each.get_paths())
    rings = (Path(ring) for path in paths for ring in path.to_polygons())
    return sum((ring.contains_points(points) for ring in rings), np.zeros(len(points))) % 2 == 1


def words(ax):
    """Each line of text in the rendered figure. A formula would come apart into its glyphs."""
    import matplotlib

    file = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(file, format="svg")
    return [each.text for each in ElementTree.fromstring(file.getvalue()).findall(".//{*}text")]


def same_rows(actual, expected):
    actual, expected = np.unique(actual, axis=0), np.unique(expected, axis=0)
    return len(expected) > 0 and actual.shape == expected.shape and np.allclose(actual, expected)
