"""File formats. Past these modules, nobody sees a protobuf."""
