"""The pages that `covey ui` opens. Only `service` is imported before a browser connects."""
