// Folded sections and enlarged pictures. Without scripts, every section stays open.
"use strict";
const folds = [...document.querySelectorAll("details")];
let closedFolds = folds;
const closeFolds = () => closedFolds.forEach((fold) => (fold.open = false));
closeFolds();
addEventListener("beforeprint", () => {
  closedFolds = folds.filter((fold) => !fold.open);
  closedFolds.forEach((fold) => (fold.open = true));
});
addEventListener("afterprint", closeFolds);

const enlarged = document.body.appendChild(document.createElement("dialog"));
enlarged.onclick = () => enlarged.close();
for (const image of document.querySelectorAll(".tile > img, .chart > img")) {
  Object.assign(image, { tabIndex: 0, title: "Click to enlarge" });
  image.onclick = () => {
    const copy = (image.closest(".tile") ?? image).cloneNode(true);
    enlarged.className = image.closest(".film") ? "film" : "";
    enlarged.replaceChildren(copy);
    enlarged.showModal();
  };
  image.onkeydown = (event) => { if (event.key === "Enter") image.onclick(); };
}
