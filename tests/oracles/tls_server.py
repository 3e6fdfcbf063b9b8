"""Serves the working folder over TLS on loopback: `tls_server.py CERTIFICATE KEY PORT_FILE`."""

import http.server
import ssl
import sys
from pathlib import Path

context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(sys.argv[1], sys.argv[2])
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
server.socket = context.wrap_socket(server.socket, server_side=True)
Path("port.new").write_text(str(server.server_port))
Path("port.new").rename(sys.argv[3])
server.serve_forever()
