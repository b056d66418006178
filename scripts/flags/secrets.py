from .options import ApiKeyFile, Insecure, JoinTokenFile, TlsCert, TlsKey

__all__ = ["ApiKeyFile", "Insecure", "JoinTokenFile", "TlsCert", "TlsKey"]
