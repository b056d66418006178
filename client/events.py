from .routes import follow as follow
