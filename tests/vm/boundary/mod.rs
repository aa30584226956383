//! What the host does where it opens a connection: it adds keys, and holds risky requests.
