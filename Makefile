.PHONY: demo test lint postgres

demo: postgres
	cargo run --locked -- demo

test: postgres
	cargo test --locked --workspace

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings

postgres:
	@scripts/ensure-postgres.sh
