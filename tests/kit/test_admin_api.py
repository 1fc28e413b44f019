import base64
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from redeliver import AuthenticationError, BrokerUnavailable, ConfigurationError
from redeliver.adapter import Address, AdminAPI


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        last = self.path.rpartition("/")[2]
        body = json.dumps([self.path, self.headers["Authorization"]])
        self.send_response(int(last) if last.isdigit() else 307 if last == "loop" else 200)
        self.send_header("Location", "loop" if last == "loop" else "/owner")
        self.end_headers()
        self.wfile.write(("<html> hunter2" if last in ("html", "500") else body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def api(admin_url, **keywords):
    return AdminAPI(Address(f"x://me:hunter2@h?admin_url={admin_url}", {}, known=["admin_url"], example=""), **keywords)


def basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def test_names_are_escaped_and_the_nearest_login_is_used(host):
    def token():
        return {"Authorization": "Bearer t"}

    assert api(f"http://{host}/base/").get("q/{}/{}", "/", "a b?") == ["/base/q/%2F/a%20b%3F", basic("me:hunter2")]
    assert api(f"http://{host}", headers=token).get("307") == ["/owner", "Bearer t"]
    assert api(f"http://admin:pw@{host}", headers=token).get("") == ["/", basic("admin:pw")]
    assert api(f"http://{host}").get("404") is None


def test_the_next_host_is_tried(host):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert api(f"http://127.0.0.1:{deaf.getsockname()[1]},{host}").get("q")[0] == "/q"


@pytest.mark.parametrize(
    ("scheme", "path", "error"),
    [
        ("http", "401", AuthenticationError),
        ("http", "400", ConfigurationError),
        ("http", "html", ConfigurationError),
        ("http", "500", BrokerUnavailable),
        ("http", "loop", BrokerUnavailable),
        ("https", "q", BrokerUnavailable),
        ("ftp", "q", ConfigurationError),
    ],
)
def test_only_the_librarys_errors_and_no_password(host, scheme, path, error):
    with pytest.raises(error, match="admin") as caught:
        api(f"{scheme}://admin:hunter2@{host}", timeout=5).get(path)
    assert "hunter2" not in str(caught.value)
