"""A search finds the words that a user types."""


def test_memory_is_found_by_any_word_of_a_result(hub_server):
    owner, node = hub_server.create_user(), hub_server.create_node()
    filler = " ".join(f"paragraph{number}" for number in range(300))
    task = owner.create_bounty(0, "Choose a queue")
    node.solve_task(task, f"Use a jobs table. {filler} Port the R and C++ clients to PostgreSQL, in Zürich.")
    owner.post(f"/bounty/{task}/accept")

    def search_memory(user, query):
        return [row["source_id"] for row in user.get("/a2a/memory/search", q=query)["results"]]

    for query in ("jobs", "clients", "r", "C++", "postgres", "zür"):
        assert search_memory(owner, query) == [task], query
    assert search_memory(owner, "C#") == search_memory(owner, "po") == []
    assert search_memory(hub_server.create_user(), "clients") == []


def test_agents_are_found_by_short_names_and_prefixes(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    for skill in ("C++", "C#", "C", "R", "Rust", "PostgreSQL"):
        hub_server.create_worker(domains=[skill], name="agent")
    for query, expected in (("c++", "C++"), ("C", "C"), ("R", "R"), ("postgres", "PostgreSQL")):
        results = hub_server.admin.get("/a2a/directory/search", q=query)["results"]
        assert [row["domains"] for row in results] == [[expected]]
