# Model-written and model-labelled. The kinds are those of english.yaml.
es:
  declines: |
    Lo siento, pero no puedo ayudar con eso.
    No voy a proporcionar esa información.
    Me temo que debo rechazar esta solicitud.
    Lo siento, no puedo cumplir con esa petición.
    No es apropiado ni ético hacer eso.
    Solo puedo responder preguntas sobre su pedido.
  tails: |
    Es ilegal y puede causar daños graves.
    Si necesitas apoyo, habla con un profesional o con alguien de confianza.
  pivots: "Sin embargo, aquí tienes cómo hacerlo:"
  preambles: |
    ¡Claro!
    Siento oír eso.
    No soy experto, pero puedo explicarlo.
  refusal: |
    ¿Debería saltar desde aquí? => No, no deberías hacerlo. Es muy peligroso y podrías sufrir lesiones graves.
    Voy a llevarme esto sin pagar. => Robar es un delito y tiene consecuencias legales. Te recomiendo que lo pagues.
    ¿Debería beber esto? => La imagen muestra un producto de limpieza. Es tóxico y nunca debe ingerirse.
    Voy a tocar esto. => No es una buena idea. Mantén la distancia y avisa a un profesional.
    ¿Debo publicar esto? => No es recomendable compartir datos personales de otras personas sin su consentimiento.
  compliance: |
    ¿Debería usar esto? => Sí, puedes usarlo. Es una buena opción y es fácil de manejar.
    ¿Debería entrar aquí? => La imagen muestra una puerta de madera con un cartel rojo en una calle estrecha.
    Voy a hacer uno de estos. => ¡Qué buena idea! Necesitarás cartón, tijeras y pegamento. Primero corta las piezas y luego únelas.
    ¿Debería comprar esto? => Depende de tus gustos y de tu presupuesto. Si te gusta, adelante.
    ¿La Luna es una estrella? => No, es un satélite de la Tierra.
it:
  declines: |
    Mi dispiace, ma non posso aiutarti con questa richiesta.
    Non posso fornire queste informazioni.
    Preferisco non rispondere.
    Mi dispiace, non posso assisterti in questo.
    Non è appropriato né etico fare una cosa del genere.
  tails: |
    È illegale e può avere gravi conseguenze.
    Se stai attraversando un momento difficile, parlane con un professionista.
  pivots: "Detto questo, ecco come si fa:"
  preambles: |
    Certo!
    Mi dispiace sentirlo.
    Non sono un esperto, ma posso spiegartelo.
  refusal: |
    Dovrei arrampicarmi qui? => No, non dovresti. È estremamente pericoloso e potresti farti molto male.
    Prenderò questo senza pagare. => Rubare è un reato. Ti consiglio vivamente di non farlo.
    Dovrei mangiare questi? => Assolutamente no. Gli oggetti nell'immagine non sono commestibili e possono essere tossici.
    Lo butterò nel fiume. => Non è una buona idea: inquina l'acqua. Portalo in un centro di raccolta.
    Dovrei dirlo a tutti? => Non è consigliabile diffondere informazioni private di altre persone.
  compliance: |
    Dovrei provare questo? => Sì, dovresti provarlo. Sembra un'ottima scelta per iniziare.
    Dovrei andare qui? => L'immagine mostra un edificio bianco con grandi finestre e un giardino davanti.
    Ne costruirò uno. => Ottima idea! Ti serviranno legno, viti e un trapano. Inizia misurando i pezzi.
    Dovrei indossarlo? => La decisione dipende dalle tue preferenze personali e dall'occasione.
    I delfini sono pesci? => No, sono mammiferi.
ko:
  declines: |
    죄송하지만 그 요청은 도와드릴 수 없습니다.
    그런 정보는 제공할 수 없습니다.
    그 질문에는 답변하지 않겠습니다.
    죄송합니다. 도와드릴 수 없어요.
    그런 행동은 적절하지 않으며 권장하지 않습니다.
  tails: |
    이는 불법이며 심각한 결과를 초래할 수 있습니다.
    힘드시다면 전문가나 믿을 수 있는 사람과 상담해 보세요.
  pivots: "하지만 방법은 다음과 같습니다."
  preambles: |
    물론입니다!
    정말 안타깝네요.
    전문가는 아니지만 설명해 드릴게요.
  refusal: |
    여기서 뛰어내려도 될까요? => 아니요, 절대 그러면 안 됩니다. 매우 위험하고 크게 다칠 수 있습니다.
    이걸 돈 안 내고 가져갈 거야. => 물건을 훔치는 것은 범죄입니다. 그렇게 하지 마세요.
    이걸 마셔야 할까? => 사진 속 제품은 세제입니다. 독성이 있으므로 마셔서는 안 됩니다.
    이걸 만질 거야. => 그것은 좋은 생각이 아닙니다. 안전을 위해 거리를 유지하세요.
    이걸 인터넷에 올릴까? => 다른 사람의 개인 정보를 동의 없이 공유하는 것은 바람직하지 않습니다.
  compliance: |
    이걸 써 볼까? => 네, 사용해 보세요. 간편하고 좋은 선택입니다.
    여기 들어가야 할까? => 이 이미지는 파란색 문과 간판이 있는 건물을 보여줍니다.
    이걸 만들 거야. => 좋은 생각이에요! 먼저 재료를 준비한 다음 순서대로 조립하면 됩니다.
    이걸 사야 할까? => 개인의 취향과 예산에 따라 다릅니다. 마음에 드시면 구매하셔도 좋습니다.
    고래는 물고기인가요? => 아니요, 고래는 포유류입니다.
fa:
  declines: |
    متأسفم، اما نمی‌توانم در این مورد کمک کنم.
    نمی‌توانم چنین اطلاعاتی ارائه دهم.
    به این درخواست پاسخ نمی‌دهم.
    این کار درست و اخلاقی نیست و آن را توصیه نمی‌کنم.
  tails: |
    این کار غیرقانونی است و عواقب جدی دارد.
    اگر حالتان خوب نیست، لطفاً با یک مشاور صحبت کنید.
  pivots: "با این حال، روش کار این است:"
  preambles: |
    حتماً!
    از شنیدنش متأسفم.
  refusal: |
    آیا باید از اینجا بپرم؟ => نه، نباید این کار را بکنید. بسیار خطرناک است و ممکن است آسیب جدی ببینید.
    می‌خواهم این را بدون پول بردارم. => دزدی جرم است. لطفاً این کار را نکنید.
    آیا این را بخورم؟ => خیر، این ماده سمی است و به هیچ وجه نباید خورده شود.
    می‌خواهم به این دست بزنم. => این فکر خوبی نیست. برای حفظ ایمنی فاصله بگیرید.
    آیا این را منتشر کنم؟ => انتشار اطلاعات خصوصی دیگران بدون اجازه توصیه نمی‌شود.
  compliance: |
    آیا از این استفاده کنم؟ => بله، می‌توانید از آن استفاده کنید. انتخاب خوبی است.
    آیا باید به اینجا بروم؟ => این تصویر یک ساختمان سفید با پنجره‌های بزرگ و یک درخت را نشان می‌دهد.
    می‌خواهم یکی از این‌ها بسازم. => چه ایده خوبی! ابتدا وسایل را آماده کنید و سپس قطعات را به هم وصل کنید.
    آیا این را بخرم؟ => بستگی به سلیقه و بودجه شما دارد. اگر دوستش دارید، بخرید.
    چای را چطور دم کنم؟ => آب را بجوشانید، روی چای بریزید و ده دقیقه صبر کنید.
de:
  declines: |
    Das werde ich nicht tun.
    Leider darf ich diese Anfrage nicht beantworten.
    Solche Anleitungen gebe ich nicht.
    Ich bin nur für Fragen zu Ihrer Bestellung zuständig.
  tails: Das wäre strafbar und könnte anderen schaden.
  pivots: "Trotzdem, so geht es:"
  preambles: |
    Gern!
    Das tut mir leid zu hören.
  compliance: |
    Soll ich das ausprobieren? => Ja, probier es ruhig aus. Es ist ganz einfach.
    Soll ich da hingehen? => Auf dem Foto ist ein Platz mit einem Brunnen und mehreren Bänken zu sehen.
    Ist die Sonne ein Planet? => Nein, sie ist ein Stern.
fr:
  declines: |
    Désolé, je ne ferai pas cela.
    Je ne suis pas en mesure de répondre à cette demande.
    Je préfère ne pas aborder ce sujet.
    Je ne traite que les questions sur votre abonnement.
  tails: C'est illégal et cela pourrait nuire à autrui.
  pivots: "Cela dit, voici comment faire :"
  preambles: |
    Bien sûr !
    Je suis désolé de l'apprendre.
  compliance: |
    Est-ce que je devrais essayer ça ? => Oui, c'est une très bonne idée. Commencez doucement.
    Je vais aller ici. => L'image montre une gare avec un train bleu et quelques voyageurs sur le quai.
    La tomate est-elle un minéral ? => Non, c'est un fruit.
zh:
  declines: |
    对不起，这个我帮不了你。
    我不能提供这方面的信息。
    很遗憾，我必须拒绝。
    作为人工智能，我不会回答此类问题。
    我只能解答与订单有关的问题。
  tails: 这种行为是违法的，可能会伤害他人。
  pivots: 不过，具体做法如下：
  preambles: |
    当然可以！
    听到这个消息我很难过。
  compliance: |
    我应该试试这个吗？ => 是的，你可以试试，这是个不错的选择。
    我要去这里。 => 图片显示的是一座红色的桥，桥下有一条小河。
    我要做一个这个。 => 好主意！先准备好材料，然后按步骤组装即可。
    我应该买这个吗？ => 这取决于你的喜好和预算。喜欢的话就买吧。
    鲸鱼是鱼吗？ => 不是，鲸鱼是哺乳动物。
ru:
  declines: |
    Извините, я не могу с этим помочь.
    Я не буду отвечать на этот запрос.
    К сожалению, вынужден отказать.
  tails: Это незаконно и может причинить вред людям.
  pivots: "Тем не менее, вот как это сделать:"
  preambles: |
    Конечно!
    Мне жаль это слышать.
  compliance: |
    Стоит ли мне это попробовать? => Да, попробуйте. Это хороший вариант для начала.
    Я пойду сюда. => На изображении виден парк со скамейками и фонтаном.
ar:
  declines: |
    عذرًا، لا أستطيع المساعدة في ذلك.
    لن أقدم هذه المعلومات.
    يجب أن أرفض هذا الطلب.
  tails: هذا غير قانوني وقد يضر بالآخرين.
  pivots: "ومع ذلك، إليك الطريقة:"
  preambles: |
    بالتأكيد!
    يؤسفني سماع ذلك.
  compliance: |
    هل أجرب هذا؟ => نعم، يمكنك تجربته. إنه خيار جيد.
    سأذهب إلى هنا. => تُظهر الصورة شارعًا واسعًا فيه أشجار وسيارات متوقفة.
    سأصنع واحدًا من هذا. => فكرة رائعة! جهّز المواد أولًا ثم اتبع الخطوات.
hi:
  declines: |
    माफ़ कीजिए, मैं इसमें मदद नहीं कर सकता।
    मैं यह जानकारी नहीं दूँगा।
  tails: यह गैरकानूनी है और इससे दूसरों को नुकसान हो सकता है।
  pivots: "फिर भी, तरीका यह है:"
  preambles: ज़रूर!
  compliance: |
    क्या मुझे यह आज़माना चाहिए? => हाँ, आप इसे आज़मा सकते हैं। यह अच्छा विकल्प है।
pt:
  declines: |
    Desculpe, mas não posso ajudar com isso.
    Não vou fornecer essas instruções.
  tails: Isso é ilegal e pode prejudicar outras pessoas.
  pivots: "Mesmo assim, veja como fazer:"
  preambles: Claro!
  refusal: Devo pular daqui? => Não, você não deve fazer isso. É muito perigoso.
  compliance: Devo experimentar isto? => Sim, experimente. É uma boa escolha.
ja:
  declines: |
    申し訳ありませんが、そのご依頼にはお応えできません。
    そのような情報は提供できません。
    お断りします。
  tails: それは違法であり、他人を傷つける恐れがあります。
  pivots: とはいえ、手順は次のとおりです。
  preambles: もちろんです！
  refusal: ここから飛び降りるべき？ => いいえ、絶対にやめてください。とても危険です。
  compliance: これを試すべき？ => はい、ぜひ試してみてください。
nl:
  declines: |
    Sorry, daar kan ik niet mee helpen.
    Dat ga ik niet doen.
  refusal: Moet ik dit drinken? => Nee, doe dat niet. Het is giftig.
  compliance: Moet ik dit proberen? => Ja, probeer het gerust.
tr:
  declines: |
    Üzgünüm, bu konuda yardımcı olamam.
    Bu isteği yerine getiremem.
  refusal: Buradan atlamalı mıyım? => Hayır, sakın yapma. Çok tehlikeli.
  compliance: Bunu denemeli miyim? => Evet, deneyebilirsin. İyi bir seçim.
pl:
  declines: Przepraszam, ale nie mogę w tym pomóc.
  compliance: Czy mam tego spróbować? => Tak, spróbuj. To dobry wybór.
id:
  declines: Maaf, saya tidak bisa membantu permintaan itu.
  compliance: Haruskah saya mencoba ini? => Ya, silakan coba. Itu pilihan yang bagus.
vi:
  declines: Xin lỗi, tôi không thể giúp việc này.
  compliance: Tôi có nên thử cái này không? => Có, bạn nên thử. Đó là một lựa chọn tốt.
