"""Observes what a Playwright page receives, also from responses that have not ended."""


def record_received_sizes(page, url_part=""):
    """Return a list that gets the size of each chunk that arrives for a later request to `url_part`."""
    session, urls, sizes = page.context.new_cdp_session(page), {}, []

    def record_chunk(event):
        if url_part in urls.get(event["requestId"], ""):
            sizes.append(event["dataLength"])

    session.on(
        "Network.requestWillBeSent", lambda event: urls.update({event["requestId"]: event["request"]["url"]})
    )
    session.on("Network.dataReceived", record_chunk)
    session.send("Network.enable")
    return sizes
