"""Build, test and benchmark on a GPU machine with no network. Needs only the standard library."""

from .. import ROOT

CARRIED = ROOT / ".offline"
