from pathlib import Path

SUPPORT = Path(__file__).parent
FIXTURES = SUPPORT / "fixtures"
ROOT = SUPPORT.parents[1]
