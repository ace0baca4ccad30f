"""Build, test and benchmark on a GPU machine with no network. Needs only the standard library."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CARRIED = ROOT / ".offline"
