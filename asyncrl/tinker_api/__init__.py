"""An HTTP server that speaks the Tinker SDK's protocol. `protobuf` takes its schema from the SDK."""
