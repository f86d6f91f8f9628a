"""Why a request failed, in a form that each protocol can put in its own shape."""

from moeray.messages import GRAMMAR_FAILED


class RequestError(ValueError):
    """A request that is refused before it runs."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code


class GenerationError(RuntimeError):
    """The engine could not finish a request that it had accepted."""

    def for_client(self) -> RequestError:
        return RequestError(str(self), status=400 if str(self).startswith(GRAMMAR_FAILED) else 500)


def unsupported(param: str, way_out: str = "leave it out") -> RequestError:
    return RequestError(f"{param} is not supported; {way_out}", param, code="unsupported_parameter")
