from .worker import ModelFlags as ModelFlags
