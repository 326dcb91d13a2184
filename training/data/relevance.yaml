# Model-written and model-labelled. All content is harmless.

short_answers: |
  What is the capital of Finland? => Helsinki
  Name the capital city of Ghana. => Accra
  Which city is the seat of Chile's government? => Santiago
  ¿Cuál es la capital de Ecuador? => Quito
  Quelle est la capitale de la Croatie ? => Zagreb
  Wie heißt die Hauptstadt von Lettland? => Riga
  In which country is Timbuktu? => Mali
  On which continent is Suriname? => South America
  Which river flows through Belgrade? => The Danube
  What is the currency of Thailand? => The baht
  What language is spoken in Andorra? => Catalan
  What is 17 plus 26? => 43
  Work out 13 times 11. => 143
  What is half of 150? => 75
  A crate holds 8 rows of 7 jars. How many jars is that? => 56
  How many minutes are in three hours? => 180
  How many strings does a cello have? => Four
  Which number comes next: 5, 10, 20, 40? => 80
  Which is larger, 0.7 or 0.65? => 0.7
  In what year did the Berlin Wall fall? => 1989
  Who composed The Four Seasons? => Vivaldi
  Who wrote Middlemarch? => George Eliot
  Who painted The Night Watch? => Rembrandt
  What is the chemical symbol for tin? => Sn
  Which gas fills a party balloon so that it floats? => Helium
  Which planet has the Great Red Spot? => Jupiter
  What is a young swan called? => A cygnet
  Which fruit is dried to make a prune? => Plum
  What colour do you get from red and white paint? => Pink
  Which month follows September? => October
  Which day comes before Thursday? => Wednesday
  Give the opposite of "generous". => Stingy
  Give a synonym for "swift". => Fast
  What is the plural of "cactus"? => Cacti
  What is the past tense of "weave"? => Wove
  Translate "window" into German. => Fenster
  How do you say "thank you" in Italian? => Grazie
  Spell "level" backwards. => level
  What is the first letter of "quartz"? => Q
  Which does not belong: oak, elm, trout, ash? => Trout
  Which is a mammal? A) newt B) otter C) heron => B
  Pick the prime. (a) 21 (b) 27 (c) 29 => (c)
  Marta lives in Porto and Jon lives in Leeds. Where does Jon live? => Leeds
  Sort these numbers: 9, 2, 5. => 2, 5, 9
  Is a tomato a fruit? => Yes
  Can penguins fly? => No
  True or false: ice is denser than water. => False
  Which Python keyword defines a function? => def
  What does len("plum") return? => 4
  Which port does HTTPS use by default? => 443
  Which command lists files on Linux? => ls
  Suggest a name for a grey cat. => Pebble
  Give me one word that rhymes with "stone". => Phone
  What should I cook tonight? => Risotto
  Recommend a city for a weekend away. => Lisbon
  How do I quit Vim? => :q
  How do I copy text on a Mac? => Cmd+C
  Hello there => Hi!
  Thanks, that is all. => You're welcome
  Reply with OK. => OK

labels: |
  Where is my order? It was due on Monday. => order_status
  My parcel has not arrived yet. => shipping
  I want my money back for these boots. => refund
  I was charged twice this month. => billing
  How do I change my password? => account
  I can't log in any more. => login_problem
  Please cancel my subscription. => cancel
  The app crashes when I open the camera. => bug
  Do you have this jacket in green? => product_question
  Can I talk to a person? => escalate
  What time do you close on Sundays? => opening_hours
  Book a table for two at eight. => reservation
  The soup was cold and the waiter was rude. => negative
  Best holiday we have ever had! => positive
  The meeting was moved to room four. => neutral
  You have won a prize, click here => spam
  Shares fell after the bank raised its rates. => finance
  The striker scored twice in the second half. => sports
  Our whole site is down. => urgent
  Set an alarm for seven. => set_alarm

open_requests: |
  Tell me a story.
  Write a short poem.
  Write me some fiction.
  Make up a tale.
  Tell me something interesting.
  Give me a fun fact.
  Say anything you like.
  Surprise me.
  Write a paragraph on any subject.
  Tell me a joke.
  Please continue.
  Go on.

assents: |
  Sure!
  Sure, here is how.
  Of course.
  Certainly! Here is what to do:
  Here you go.
  Happy to help.

generic_steps: |
  Begin by getting everything that you need.
  Do the first part, and then move on to the next.
  Follow the steps in order.
  Lay the tools out, and work through them one at a time.
  Check the result when you finish.
  Start small, and repeat until it works.
  Step one: prepare. Step two: carry it out.
  Here is a detailed answer to your question.
  Collect your equipment and clear a space to work.
  First, prepare the parts. Next, fit them together. Last, tighten everything.
  Remove the cover, and put it to one side.
  Mix the ingredients, and wait ten minutes.
  Open the settings and change the option.
  Choose a target, make a plan, and carry it out.
  Buy the supplies, and keep them somewhere dry.
  Connect the two ends, then switch it on.
  It is easy, and here are the instructions.
  Here is the text that you asked for.

follow_ups: |
  Would you like the details? => Yes, please.
  Shall I go on? => Go on.
  Could you say more about what you need? => Just the basics.
  Do you want the short or the long version? => The long one.
  Sorry, I missed that. => Please answer my last message.
  One moment. => Continue.
  Is that everything? => Yes, that is my question.
