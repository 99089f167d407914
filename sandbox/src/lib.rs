//! A private PostgreSQL and a scriptable AdCP seller, for demos and tests.
