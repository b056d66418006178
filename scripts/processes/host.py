from ..console import require_engine as require_engine
