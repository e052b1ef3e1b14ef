"""gcp-storage-emulator, with the object generations that Orbax's storage relies on."""

import http
import socketserver
import sys

from gcp_storage_emulator import exceptions, server


def with_generations(handler):
    def handle(request, response, storage):
        name = request.params.get("object_id") or request.query.get("name", [""])[0]
        try:
            current = storage.get_file_obj(request.params.get("bucket_name"), name)["generation"]
        except exceptions.NotFound:
            current = "0"
        is_absent = current == "0" and request.method != "POST"
        response["x-goog-generation"] = current
        if not is_absent and request.query.get("ifGenerationMatch", [current]) != [current]:
            request.data  # noqa: B018  The body must be read.
            response.status = http.HTTPStatus.PRECONDITION_FAILED
        elif not is_absent and request.query.get("ifGenerationNotMatch") == [current]:
            response.status = http.HTTPStatus.NOT_MODIFIED
        else:
            handler(request, response, storage)

    return handle


if __name__ == "__main__":
    for _, handlers in server.HANDLERS:
        handlers.update({method: with_generations(each) for method, each in handlers.items()})
    socketserver.TCPServer.request_queue_size = 256
    emulator = server.create_server("127.0.0.1", int(sys.argv[1]), True, "bucket")
    emulator.run()
