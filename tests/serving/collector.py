"""An OTLP collector."""

import contextlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc


@contextlib.contextmanager
def collector(scheme, host="127.0.0.1"):
    """Yields its URL, and the list that gets the (resource, span) pairs."""
    spans = []

    def take(request):
        for each in request.resource_spans:
            spans.extend((each.resource, span) for scope in each.scope_spans for span in scope.spans)
        return otlp.ExportTraceServiceResponse()

    class OverHttp(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            take(otlp.ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    class OverGrpc(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            return take(request)

    with contextlib.ExitStack() as stack:
        if scheme == "grpc":
            server = grpc.server(ThreadPoolExecutor(1))
            otlp_grpc.add_TraceServiceServicer_to_server(OverGrpc(), server)
            port = server.add_insecure_port(f"{host}:0")
            server.start()
            stack.callback(server.stop, None)
        else:
            server = stack.enter_context(http.server.HTTPServer((host, 0), OverHttp))
            port = server.server_port
            threading.Thread(target=server.serve_forever, args=(0.02,)).start()
            stack.callback(server.shutdown)
        yield f"{scheme}://{host}:{port}", spans
