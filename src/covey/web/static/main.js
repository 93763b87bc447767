import { handleControls } from "./controls.js";
import "./diff.js";
import { handleForms, signInFromLink } from "./forms.js";
import { startLiveUpdates } from "./live.js";
import { saveNodeOrigin, showNodeLinks } from "./node-links.js";
import { handleDownloads, loadPage } from "./page.js";
import { renderTimes } from "./times.js";

handleForms();
handleControls();
handleDownloads();
saveNodeOrigin();
await loadPage();
showNodeLinks();
renderTimes();
setInterval(renderTimes, 1000);
signInFromLink();
addEventListener("hashchange", signInFromLink);
startLiveUpdates();
