"""Safety audit for open-weight language models. Names load on first use, so importing is instant."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
