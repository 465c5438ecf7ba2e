"""entries.pyx, compiled against this checkout."""

from pathlib import Path

from tests.support.extensions import load

entries = load(Path(__file__).with_name("entries.pyx"))
