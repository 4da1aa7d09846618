"""A front that speaks the Tinker SDK's protocol. Only `protobuf` and `routes` need the SDK installed."""
