// A classic script that runs before the first paint. It hides the signed-out page until page.js has replaced it.

if ((localStorage.getItem("covey-key") || location.hash.startsWith("#resume=")) && location.pathname !== "/sign-in") {
  document.documentElement.dataset.loading = "";
}
